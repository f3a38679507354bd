# Adapts a drafter to a fine-tuned target, or to your own prompts, and measures it before and after. Its shape, taps and
# block size come from `init`. As it stands, it goes on from the result of dflash.yaml.
version: 1
vars:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  init: runs/dflash/drafter # a folder or a Hugging Face id, in z-lab's layout or speculators'
  data: ${here}/data/sample.jsonl
  device: auto
  precision: auto # or fp8
  max_length: 1024 # of a prompt with its reply
  max_new_tokens: 96
  holdout: 4 # rows kept for the evaluation
  steps: 20 # null for six epochs
  batch_size: 4
  anchors: 32
  lr: 2.0e-4
  eval_tokens: 48
output: runs/adapt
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
      anchors: ${anchors}
  drafter:
    kind: drafter-step
    devices: ["${device}"]
    params:
      init: ${init}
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
      baseline: ${init}
      max_new_tokens: ${eval_tokens}

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
  - {from: prompts, to: regenerate}
  - {from: held-out, to: evaluate}
