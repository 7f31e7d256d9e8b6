"""A saved view of the run table. Without one, MLflow shows no param or metric."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping

#: The value of `viewStateShareKey` in a page's address.
VIEW_KEY = "scalability"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW_KEY}"

# MLflow leaves out those that no run has. global_world_size is itwinai's.
_PARAMS = ("strategy", "world_size", "global_world_size")
_METRICS = ("epoch_time_s", "step_time_s", "samples_per_s", "energy_wh", "computation_fraction")


def saved_view() -> str:
    columns = [f"params.`{key}`" for key in _PARAMS] + [f"metrics.`{key}`" for key in _METRICS]
    state = {"selectedColumns": columns, "columnOrder": columns}
    # Recent releases list a named state under Views. Earlier ones read the state itself.
    named = {"name": "Sizes", "createdAt": int(time.time() * 1000), "state": json.dumps(state)}
    return json.dumps({**named, **state})


def experiment_tags(present: Mapping[str, str]) -> dict[str, str]:
    """Return the tags to set on an experiment that has these."""
    return {} if VIEW_TAG in present else {VIEW_TAG: saved_view()}
