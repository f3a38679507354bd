# The most acceptance for a few minutes of two cores: the recipe of docs/recipes.md, an anchor at every token, and each
# answer seen once. The target answers only the prompts that the steps need, so the whole run's time follows `steps`.
# `dflash-flow init` sizes the same recipe for your data and GPUs.
extends: dflash.yaml
vars:
  steps: 150
  batch_size: 2
  architecture: dflash2
  weighting: dpace
  loss: kl
  optimizer: muon
  layers: 1
  block_size: 4
  anchors: 96
  lr: 3.0e-3
output: runs/best

nodes:
  prompts:
    params: {batch_size: "${batch_size}", steps: "${steps}", epochs: 1}
  drafter:
    params:
      start: zero
      equilibrate: true
      momentum: 0.85
      schedule: constant
      weight_decay: 0.1
      average: 0.1
      shortlist: 4096
