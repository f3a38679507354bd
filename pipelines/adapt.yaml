# Adapts a drafter to a fine-tuned target, or to your own prompts, and measures it before and after. Its shape, taps and
# block size come from `init`. As it stands, it goes on from the result of dflash.yaml.
extends: dflash.yaml
vars:
  init: runs/dflash/drafter # a folder or a Hugging Face id, in z-lab's layout or speculators'
  steps: 20
  block_size: null # or another size, to fine-tune at that
  lr: 2.0e-4
output: runs/adapt

nodes:
  drafter:
    params: {init: "${init}", architecture: null, layers: null, start: null, weighting: null}
  evaluate:
    params: {baseline: "${init}"}
