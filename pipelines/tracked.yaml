# Training with its metrics in Weights & Biases or MLflow. python3 must have that service's client.
extends: train.yaml
vars:
  tracker: wandb # or mlflow
  tracking: {} # for wandb.init, such as {project: drafters}; for MLflow, tracking_uri, experiment and run_name
output: runs/tracked

nodes:
  tracker:
    kind: process
    params:
      command: [python3, "${here}/plugins/dflash_${tracker}.py"]
      inputs: {metrics: metrics}
      params: ${tracking}

edges:
  - {from: loader, to: target}
  - {from: target, to: pack}
  - {from: pack, to: drafter}
  - {from: drafter.metrics, to: tracker}
