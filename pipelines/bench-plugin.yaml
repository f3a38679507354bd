# How fast features leave a Python plugin: it copies out rows of Qwen3-8B's size in bf16, and nothing takes them.
# The rate is the run's tokens/s times 40,960 bytes.
version: 1
vars:
  model: Qwen/Qwen3-8B # only its config.json is read
  steps: 10
output: runs/bench-plugin
checkpoint: {every: never}

nodes:
  loader:
    kind: loader
    params: {model: "${model}", synthetic: 4096, batch_size: 8, steps: "${steps}"}
  target:
    kind: process
    devices: [cpu]
    params:
      command: [python3, "${here}/plugins/constant_features.py"]
      inputs: {rows: rows}
      outputs: {features: features}
      params: {model: "${model}"}
  pack:
    kind: pack

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
