# Offline training: one stage stores the features of one epoch, and the next trains on them with no target loaded.
# To train again on stored features, keep the second stage alone and point `folder` at them.
extends: train.yaml
vars:
  epochs: 6
output: runs/offline

nodes:
  loader:
    params: {steps: null, epochs: 1}
  features:
    kind: feature-write
  reader:
    kind: feature-read
    after: features
    params:
      folder: {from: features}
      epochs: ${epochs}

edges:
  - {from: loader, to: target}
  - {from: target, to: features}
  - {from: reader, to: pack}
  - {from: pack, to: drafter}
