# The most acceptance for a few minutes of two cores: DFlash2, D-PACE, an anchor at every token, and each answer seen
# once. The target answers only the prompts that the steps need, so the whole run's time follows `steps`.
# On GPUs, let `dflash-flow init` size the same recipe. docs/performance.md has the comparison that chose it.
version: 1
vars:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: ${here}/data/sample.jsonl
  device: auto
  precision: auto # or fp8
  max_length: 1024 # of a prompt with its reply
  max_new_tokens: 96
  holdout: 4 # rows kept for the evaluation
  steps: 150 # null for six epochs
  batch_size: 2
  architecture: dflash2
  weighting: dpace
  layers: 1
  block_size: 4
  anchors: 96
  lr: 3.0e-3
  eval_tokens: 48
output: runs/best
seed: 0
checkpoint: {every: 20m, keep: 2}

nodes:
  prompts:
    kind: loader
    params:
      model: ${model}
      data: ${data}
      max_length: ${max_length}
      batch_size: ${batch_size}
      steps: ${steps}
      epochs: 1
  regenerate:
    kind: regenerate
    devices: ["${device}"]
    params:
      model: ${model}
      precision: ${precision}
      max_new_tokens: ${max_new_tokens}

  loader:
    kind: loader
    after: regenerate
    params:
      model: ${model}
      data: {from: regenerate}
      max_length: ${max_length}
      holdout: ${holdout}
      batch_size: ${batch_size}
      steps: ${steps}
  target:
    kind: target-forward
    devices: ["${device}"]
    params:
      model: ${model}
      precision: ${precision}
  pack:
    kind: pack
    params:
      block_size: ${block_size}
      anchors: ${anchors}
  drafter:
    kind: drafter-step
    devices: ["${device}"]
    params:
      architecture: ${architecture}
      layers: ${layers}
      start: echo
      weighting: ${weighting}
      lr: ${lr}
      precision: ${precision}

  held-out:
    kind: loader
    after: drafter
    params:
      model: ${model}
      data: {from: regenerate}
      max_length: ${max_length}
      holdout: ${holdout}
      split: holdout
  evaluate:
    kind: evaluate
    devices: ["${device}"]
    params:
      model: ${model}
      precision: ${precision}
      drafter: {from: drafter}
      max_new_tokens: ${eval_tokens}

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
  - {from: prompts, to: regenerate}
  - {from: held-out, to: evaluate}
