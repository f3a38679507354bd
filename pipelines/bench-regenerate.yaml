# Decoding at Qwen3-8B's shapes with random weights: prompts of 128 tokens, replies of 512. See docs/performance.md.
version: 1
vars:
  model: Qwen/Qwen3-8B
  device: cuda:0
  precision: auto # or fp8
  rows: 256 # in flight
  steps: 2 # of that many prompts
output: runs/bench-regenerate

nodes:
  prompts:
    kind: loader
    params: {model: "${model}", synthetic: 128, max_length: 640, batch_size: "${rows}", steps: "${steps}"}
  regenerate:
    kind: regenerate
    devices: ["${device}"]
    params: {model: "${model}", weights: random, precision: "${precision}", rows: "${rows}", max_new_tokens: 512}

edges:
  - {from: prompts, to: regenerate}
