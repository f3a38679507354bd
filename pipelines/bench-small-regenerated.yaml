# The workload Small of docs/performance.md, with answers that the target writes itself.
extends: bench-small.yaml
output: runs/bench-small-regenerated

nodes:
  prompts:
    kind: loader
    params: {model: "${model}", data: "${data}", max_length: 512}
  regenerate:
    kind: regenerate
    devices: [cpu]
    params: {model: "${model}", max_new_tokens: 96, rows: 200}
  loader:
    after: regenerate
    params: {data: {from: regenerate}}

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
  - {from: prompts, to: regenerate}
