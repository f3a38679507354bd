# The training of the workload Real in docs/performance.md. tests/peers/real.py writes its data, and judges its drafter.
extends: train.yaml
vars:
  data: answers.jsonl
  device: cuda:0
  steps: 800
  precision: auto # or fp8
output: runs/bench-real
checkpoint: {every: never}

nodes:
  loader:
    params: {batch_size: 32, max_length: 512, micro_batch_tokens: 16384}
  target:
    params: {precision: "${precision}"}
  pack:
    params: {block_size: 8, anchors: 96, pass_slots: 32768}
  drafter:
    params: {precision: "${precision}", layers: 3}
