# Needs the program in this folder:
# cargo run --release -p feature-meter --example feature-meter -- run pipelines/plugins/rust/pipeline.yaml
version: 1
vars:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: ${here}/../../data/sample.jsonl
  device: auto
  steps: 60
output: runs/feature-meter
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
    kind: target-forward
    devices: ["${device}"]
    params:
      model: ${model}
  meter:
    kind: feature-meter
    devices: ["${device}"]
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
  - {from: target, to: meter}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
