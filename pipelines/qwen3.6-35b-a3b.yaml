# Qwen3.6-35B-A3B on one GPU, from prompts to a measured drafter. It fits 80 GB in FP8, and an H200 in bf16 too.
extends: gemma-4-26b-a4b.yaml
vars:
  model: Qwen/Qwen3.6-35B-A3B
  precision: fp8 # or auto
output: runs/qwen3.6-35b-a3b
