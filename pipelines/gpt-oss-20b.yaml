# gpt-oss-20b on one GPU of 80 GB, from prompts to a measured drafter with the depth and block of z-lab's.
version: 1
vars:
  model: openai/gpt-oss-20b
  data: ${here}/data/sample.jsonl # replace it: --set data=my-prompts.jsonl
  device: cuda:0
  precision: auto # or fp8
  max_length: 4096 # of a prompt with its reply
  max_new_tokens: 2048
  holdout: 16 # rows kept for the evaluation
  steps: null # null for six epochs
  batch_size: 32
  architecture: dflash2 # dflash2 accepts more; dflash is what older servers load
  weighting: dpace
  layers: 8
  block_size: 8
  anchors: 512
  lr: 6.0e-4
  eval_tokens: 512
output: runs/gpt-oss-20b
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
