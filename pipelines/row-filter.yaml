# A node in Python between the loader and the target. It needs python3 and nothing else.
version: 1
vars:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: ${here}/data/sample.jsonl
  device: auto
  steps: 60
output: runs/row-filter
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
  filter:
    kind: process
    params:
      command: [python3, "${here}/plugins/row_filter.py"]
      inputs: {rows: rows}
      outputs: {rows: rows}
      params: {least_supervised: 32}
  target:
    kind: target-forward
    devices: ["${device}"]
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
  - {from: loader, to: filter}
  - {from: filter, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
