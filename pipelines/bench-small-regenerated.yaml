# The workload Small of docs/performance.md, with answers that the target writes itself.
version: 1
vars:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: gsm8k-600.jsonl
  device: cpu
output: runs/bench-small-regenerated
seed: 0
checkpoint: {every: never}

nodes:
  prompts:
    kind: loader
    params: {model: "${model}", data: "${data}", max_length: 512}
  regenerate:
    kind: regenerate
    devices: [cpu]
    params: {model: "${model}", max_new_tokens: 96, rows: 200}
  loader:
    kind: loader
    after: regenerate
    params:
      model: ${model}
      data: {from: regenerate}
      batch_size: 4
      steps: 150
      shuffle: false
  target:
    kind: target-forward
    devices: ["${device}"]
    params:
      model: ${model}
      taps: [1, 14, 27]
  pack:
    kind: pack
    params: {block_size: 8, anchors: 32}
  drafter:
    kind: drafter-step
    devices: ["${device}"]
    params:
      layers: 2
      lr: 2.0e-3
      gamma: 4
      mask_token_id: 16

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
  - {from: prompts, to: regenerate}
