# Gemma 4 26B-A4B on one GPU of 80 GB, from prompts to a measured drafter. With --set model it serves the other sizes.
extends: dflash.yaml
vars:
  model: google/gemma-4-26B-A4B-it
  data: ${here}/data/sample.jsonl # replace it: --set data=my-prompts.jsonl
  device: cuda:0
  max_length: 4096
  max_new_tokens: 2048
  holdout: 16
  steps: null
  batch_size: 32
  architecture: dflash2
  weighting: dpace
  layers: 5
  block_size: 16
  anchors: 512
  lr: 6.0e-4
  eval_tokens: 512
output: runs/gemma-4-26b-a4b
