"""A saved view of the run table. Without one, MLflow shows no param or metric."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

#: The value of `viewStateShareKey` in a page's address.
VIEW_KEY = "scalability"
VIEW_TAG = f"mlflow.sharedViewState.{VIEW_KEY}"

# MLflow sorts params as text, with 16 before 2, so the size is shown by its metric.
_SIZE = "metrics.`world_size`"
# MLflow leaves out the columns that no run has. global_world_size is itwinai's.
_COLUMNS = (
    "params.`strategy`",
    "params.`global_world_size`",
    _SIZE,
    "metrics.`steady_epoch_time_s`",
    "metrics.`steady_step_time_s`",
    "metrics.`steady_samples_per_s`",
    "metrics.`steady_energy_wh`",
    "metrics.`computation_fraction`",
)
# The columns that earlier releases saved. A view that is still exactly that may be replaced.
_EARLIER_COLUMNS = (
    "params.`strategy`",
    "params.`world_size`",
    "params.`global_world_size`",
    "metrics.`epoch_time_s`",
    "metrics.`step_time_s`",
    "metrics.`samples_per_s`",
    "metrics.`energy_wh`",
    "metrics.`computation_fraction`",
)


def experiment_tags(present: Mapping[str, str]) -> dict[str, str]:
    """Return the tags that save our view on an experiment with the `present` tags.

    There are none if it has the current view, or one that its user changed.
    """
    if VIEW_TAG in present and not _is_earlier_view(present[VIEW_TAG]):
        return {}
    return {VIEW_TAG: _view(_COLUMNS, orderByKey=_SIZE, orderByAsc=True)}


def _is_earlier_view(saved: str) -> bool:
    undated = re.sub(r'"createdAt": \d+', '"createdAt": 0', saved, count=1)
    return undated == _view(_EARLIER_COLUMNS)


def _view(columns: tuple[str, ...], **order: object) -> str:
    state = {"selectedColumns": columns, "columnOrder": columns, **order}
    # Recent releases list a named state under Views. Earlier ones read the state itself.
    named = {"name": "Sizes", "createdAt": 0, "state": json.dumps(state)}
    return json.dumps({**named, **state})
