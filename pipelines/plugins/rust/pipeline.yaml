# Needs the program in this folder:
# cargo run --release -p feature-meter --example feature-meter -- run pipelines/plugins/rust/pipeline.yaml
extends: ../../train.yaml
output: runs/feature-meter

nodes:
  meter:
    kind: feature-meter
    devices: ["${device}"]

edges:
  - {from: loader, to: target}
  - {from: target, to: meter}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
