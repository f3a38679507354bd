# Any model that transformers runs, in place of target-forward. python3 must have torch, transformers and accelerate.
extends: train.yaml
output: runs/transformers-target

nodes:
  target:
    kind: process
    params:
      command: [python3, "${here}/plugins/transformers_target.py"]
      inputs: {rows: rows}
      outputs: {features: features}
      timeout: 30m # loading may include a download
      params:
        model: ${model}
