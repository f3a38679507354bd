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
  temperature: 0 # as the target will be served
  thinking: null # true or false, likewise; null leaves it to the chat template
  server: null # such as http://localhost:8000/v1, to have your own server write the answers
  holdout: 4 # rows kept for the evaluation
  steps: 50 # null for six epochs
  patience: null # training ends after so many evaluations without a gain
  batch_size: 4
  architecture: dflash # dflash2 accepts more; dflash is what older servers load
  weighting: decay # decay, or dpace, which gains in longer runs
  loss: null # null for the architecture's own, or kl, which learns the target's whole distribution
  optimizer: adamw # adamw, or muon, which gains in longer runs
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
      template_options: {enable_thinking: "${thinking}"}
  regenerate:
    kind: regenerate
    devices: ["${device}"]
    params:
      model: ${model}
      precision: ${precision}
      max_new_tokens: ${max_new_tokens}
      temperature: ${temperature}
      server: ${server}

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
      loss: ${loss}
      optimizer: ${optimizer}
      lr: ${lr}
      patience: ${patience}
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
      temperature: ${temperature}

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
  - {from: prompts, to: regenerate}
  - {from: held-out, to: evaluate}
