"""Sends a drafter's metrics to MLflow. Its `params` may have `tracking_uri`, `experiment` and `run_name`."""

import json
from typing import Any

import dflash_plugin
import dflash_sink

TAG = "dflash_flow_run"
# MLflow takes 1,000 metrics in a batch, and a step has fewer than 100.
STEPS_AT_ONCE = 10
# Every step has this figure, and it is sent last.
WITNESS = "rows"


class Mlflow(dflash_sink.Sink):
    def open(self, run_id: str, name: str, settings: dict[str, Any]) -> int:
        from mlflow import MlflowClient

        self.client = MlflowClient(self.params.get("tracking_uri"))
        title = self.params.get("experiment", "dflash-flow")
        known = self.client.get_experiment_by_name(title)
        experiment = known.experiment_id if known else self.client.create_experiment(title)
        if runs := self.client.search_runs([experiment], f"tags.{TAG} = '{run_id}'"):
            self.id = runs[0].info.run_id
            self.client.update_run(self.id, status="RUNNING")
        else:
            run_name = self.params.get("run_name", name)
            self.id = self.client.create_run(experiment, tags={TAG: run_id}, run_name=run_name).info.run_id
            for node, params in settings.items():
                for key, value in (params or {}).items():
                    if value is not None:
                        self.client.log_param(self.id, f"{node}.{key}", json.dumps(value))
        # A batch that a kill has cut holds some figures of steps that will be sent again.
        keys = self.client.get_run(self.id).data.metrics
        self.last = {key: max(point.step for point in self.client.get_metric_history(self.id, key)) for key in keys}
        return int(self.last.get(WITNESS, 0))

    def send(self, lines: list[dict[str, Any]]) -> None:
        from mlflow.entities import Metric

        for first in range(0, len(lines), STEPS_AT_ONCE):
            metrics = [
                Metric(key, value, int(line["time"] * 1000), line["step"])
                for line in lines[first : first + STEPS_AT_ONCE]
                for key, value in dflash_sink.figures(line).items()
                if line["step"] > self.last.get(key, 0)
            ]
            self.client.log_batch(self.id, sorted(metrics, key=lambda metric: metric.key == WITNESS), synchronous=True)

    def close(self) -> None:
        self.client.set_terminated(self.id)


dflash_plugin.run(Mlflow)
