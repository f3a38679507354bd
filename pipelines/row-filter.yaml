# A node in Python between the loader and the target. It needs python3 and nothing else.
extends: train.yaml
output: runs/row-filter

nodes:
  filter:
    kind: process
    params:
      command: [python3, "${here}/plugins/row_filter.py"]
      inputs: {rows: rows}
      outputs: {rows: rows}
      params: {least_supervised: 32}

edges:
  - {from: loader, to: filter}
  - {from: filter, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
