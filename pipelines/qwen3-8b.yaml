# The recipe of the DFlash paper (arXiv 2602.06036) for Qwen3-8B. It fits one 80 GB GPU; list more for data parallel.
# The paper trains on 800K prompts that the target has answered itself.
extends: train.yaml
vars:
  model: Qwen/Qwen3-8B
  data: ${here}/data/sample.jsonl # replace it: --set data=my-conversations.jsonl
  devices: [cuda:0]
  precision: auto # or fp8
output: runs/qwen3-8b

nodes:
  loader:
    params: {batch_size: 32, max_length: 4096, epochs: 6, steps: null}
  target:
    devices: ${devices}
    params: {precision: "${precision}", taps: [1, 9, 17, 25, 33]}
  pack:
    params: {block_size: 16, anchors: 512}
  drafter:
    devices: ${devices}
    params: {precision: "${precision}", layers: 5, lr: 6.0e-4, schedule: cosine, warmup: 0.04, clip: 1.0, gamma: 7}
