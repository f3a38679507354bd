# From a model and prompts to a proven drafter: the target answers the prompts, a drafter learns from those answers,
# and its export is measured by real speculative decoding of rows that it never saw.
# The sample prompts are model-written and few, so their drafter shows that everything works and no more.
version: 1
vars:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: ${here}/data/sample.jsonl
  device: auto
  precision: auto # or fp8
  max_length: 1024 # of a prompt with its reply
  max_new_tokens: 96
  holdout: 4 # rows kept for the evaluation
  steps: 50 # null for six epochs
  batch_size: 4
  architecture: dflash # dflash2 accepts more; dflash is what older servers load
  weighting: decay # dpace gains in longer runs
  layers: 2
  block_size: 8
  anchors: 32
  lr: 2.0e-3
  eval_tokens: 48
output: runs/dflash
seed: 0
checkpoint: {every: 20m, keep: 2}

nodes:
  prompts:
    kind: loader
    params:
      model: ${model}
      data: ${data}
      max_length: ${max_length}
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
