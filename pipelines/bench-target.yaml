# Times the target alone, for instance on one replica and on two: --set 'devices=[cpu:0, cpu:1]'.
version: 1
vars:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  devices: [auto]
  length: 256
  steps: 4
output: runs/bench-target

nodes:
  loader:
    kind: loader
    params:
      model: ${model}
      synthetic: ${length}
      micro_batch_tokens: ${length}
      steps: ${steps}
  target:
    kind: target-forward
    devices: ${devices}
    params:
      model: ${model}
      weights: random

edges:
  - {from: loader, to: target}
