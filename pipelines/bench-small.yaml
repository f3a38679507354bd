# The workload Small of docs/performance.md. Its data is the first 600 rows of GSM8K's test set.
extends: train.yaml
vars:
  data: gsm8k-600.jsonl
  device: cpu
output: runs/bench-small
checkpoint: {every: never}

nodes:
  loader:
    params: {max_length: null, steps: 150, shuffle: false}
  target:
    params: {taps: [1, 14, 27]}
  drafter:
    params: {gamma: 4, mask_token_id: 16}
