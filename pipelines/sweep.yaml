# Several recipes from one pass of the target. `dflash-flow report runs/sweep` ranks them on held-out rows, with each
# one's share of the time. To add a recipe, add a drafter and its edge; another block size needs its own pack.
extends: train.yaml
vars:
  data: ${here}/data/sample.jsonl # best of all the target's own answers, as dflash.yaml writes them
  steps: 30
  holdout: 4
output: runs/sweep

nodes:
  loader:
    params: {holdout: "${holdout}"}
  pack:
    params: {block_size: 4}
  drafter: null
  plain:
    kind: drafter-step
    devices: ["${device}"]
    params: &shared {layers: 1, lr: 2.0e-3}
  muon:
    kind: drafter-step
    devices: ["${device}"]
    params: {<<: *shared, start: echo, optimizer: muon}
  distilled:
    kind: drafter-step
    devices: ["${device}"]
    params: {<<: *shared, start: echo, loss: kl, weighting: dpace}
  dflash2:
    kind: drafter-step
    devices: ["${device}"]
    params: {<<: *shared, start: echo, weighting: dpace, architecture: dflash2}

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: plain}
  - {from: pack, to: muon}
  - {from: pack, to: distilled}
  - {from: pack, to: dflash2}
