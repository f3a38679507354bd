# gpt-oss-20b on one GPU of 80 GB, from prompts to a measured drafter with the depth and block of z-lab's.
extends: gemma-4-26b-a4b.yaml
vars:
  model: openai/gpt-oss-20b
  layers: 8
  block_size: 8
output: runs/gpt-oss-20b
