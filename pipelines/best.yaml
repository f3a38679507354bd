# The most acceptance for a few minutes of two cores: DFlash2, D-PACE, an anchor at every token, and each answer seen
# once. The target answers only the prompts that the steps need, so the whole run's time follows `steps`.
# On GPUs, `dflash-flow init` adds Muon and distillation to it, and sizes it.
extends: dflash.yaml
vars:
  steps: 150
  batch_size: 2
  architecture: dflash2
  weighting: dpace
  layers: 1
  block_size: 4
  anchors: 96
  lr: 3.0e-3
output: runs/best

nodes:
  prompts:
    params: {batch_size: "${batch_size}", steps: "${steps}", epochs: 1}
