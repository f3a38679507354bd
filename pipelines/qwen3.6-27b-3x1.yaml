# Qwen3.6-27B on four GPUs of 80 GB or more: three targets feed one drafter, which keeps up if rows have few anchors.
extends: qwen3.6-27b.yaml
output: runs/qwen3.6-27b-3x1

nodes:
  target: {devices: [cuda:0, cuda:1, cuda:2]}
  pack: {params: {anchors: 256}}
  drafter: {devices: [cuda:3]}
