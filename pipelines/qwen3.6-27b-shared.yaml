# Qwen3.6-27B with a target and a drafter on every GPU. No GPU waits for another kind of work and no features are
# copied, so this balances best. Each GPU must hold both; docs/devices.md has the sizes.
extends: qwen3-8b.yaml
vars:
  model: Qwen/Qwen3.6-27B
  devices: [cuda:0, cuda:1, cuda:2, cuda:3]
output: runs/qwen3.6-27b-shared

nodes:
  target:
    params: {taps: [1, 16, 31, 46, 61]}
