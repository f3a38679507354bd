# Qwen3.6-27B on four GPUs of 80 GB or more: two pairs of a target and a drafter, with a queue in host memory.
extends: qwen3.6-27b-shared.yaml
output: runs/qwen3.6-27b

nodes:
  target: {devices: [cuda:0, cuda:1]}
  pack: {devices: [cpu]} # features wait in pinned host memory
  drafter: {devices: [cuda:2, cuda:3]}

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter, capacity: 32, bytes: 16GiB}
