"""Synthetic jobs in itwinai's layout."""

from pathlib import Path

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

START_MS = 1_700_000_000_000
HEADER = (
    "name,node_id,self_cuda_time_total,cuda_time_total,cuda_time_total_str,calls,strategy,"
    "num_gpus,global_rank"
)


class Itwinai:
    def __init__(self, uri, experiment="unnamed-experiment"):
        self.uri, self.experiment = uri, experiment
        self.client = MlflowClient(uri)
        self.experiment_id = self.client.create_experiment(experiment)

    def run(self, name, parent=None, params=(), metrics=(), status="FINISHED", tags=()):
        tags = {**dict(tags), **({"mlflow.parentRunId": parent} if parent else {})}
        run_id = self.client.create_run(self.experiment_id, tags=tags, run_name=name).info.run_id
        self.client.log_batch(run_id, metrics, [Param(k, str(v)) for k, v in dict(params).items()])
        if status != "RUNNING":
            self.client.set_terminated(run_id, status)
        return run_id

    def job(
        self,
        size,
        epochs_s,
        *,
        name="job",
        under=None,
        ranks=None,
        watts=lambda second: 300,
        interval_s=1,
        operators=None,
        status="FINISHED",
        **params,
    ):
        """Samples start 5 s late, and come 15 % further apart than the params say."""
        parent = self.run(name, under)
        ends_ms = [START_MS + round(end * 1000) for end in np.nancumsum(epochs_s)]
        sampled_ms = range(START_MS + 5000, max(ends_ms, default=0), interval_s * 1150)
        params = {"strategy": "torch-ddp", "batch_size": 32, **params}
        for rank in range(ranks or size):
            metrics = [
                Metric(key, value, at_ms, (at_ms - START_MS) // 1000)
                for at_ms in (sampled_ms if watts else ())
                for key, value in (
                    ("gpu_power_W", watts((at_ms - START_MS) / 1000)),
                    ("gpu_utilization_percent", 80),
                )
            ]
            if rank == 0:
                metrics += map(Metric, ["epoch_time_s"] * 99, epochs_s, ends_ms, range(99))
            own = {"global_rank": rank, "global_world_size": size, "probing_interval": interval_s}
            run_id = self.run(f"worker_{rank}", parent, {**params, **own}, metrics, status)
            if operators:
                where = f"{params['strategy']},{size},{rank}"
                rows = [f'"{op}",-1,{us},{us},-,1,{where}' for op, us in operators.items()]
                self.profile(run_id, "\n".join([HEADER, *rows]))
        return parent

    def profile(self, run_id, text):
        path = Path("torch_profiling_averages.csv")
        path.write_text(text)
        self.client.log_artifact(run_id, str(path), path.stem)
