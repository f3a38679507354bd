# Any model that transformers runs, in place of target-forward. python3 must have torch, transformers and accelerate.
version: 1
vars:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: ${here}/data/sample.jsonl
  device: auto
  steps: 60
output: runs/transformers-target
seed: 0

nodes:
  loader:
    kind: loader
    params:
      model: ${model}
      data: ${data}
      batch_size: 4
      max_length: 1024
      steps: ${steps}
  target:
    kind: process
    devices: ["${device}"]
    params:
      command: [python3, "${here}/plugins/transformers_target.py"]
      inputs: {rows: rows}
      outputs: {features: features}
      timeout: 30m # loading may include a download
      params:
        model: ${model}
  pack:
    kind: pack
    params: {block_size: 8, anchors: 32}
  drafter:
    kind: drafter-step
    devices: ["${device}"]
    params:
      layers: 2
      lr: 2.0e-3

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
