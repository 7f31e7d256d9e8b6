"""Store results that were read from files as MLflow runs, beside those that were recorded."""

from __future__ import annotations

import contextlib
import hashlib
import tempfile
import time
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

from scalability_profiling.outside.publisher.view import experiment_tags
from scalability_profiling.shared.masking import mask_param
from scalability_profiling.shared.schema import FAILED
from scalability_profiling.shared.store.writing import MetricValue, OwnRun, Writer
from scalability_report.analysis.results import Results
from scalability_report.analysis.steady import SteadyRun, is_untimed
from scalability_report.model import Exclusion, Run
from scalability_report.sources.imported import FILE, FOLDER, IMPORT_TAG, encode

#: Marks all imported runs, so that one search finds them.
_SOURCE_TAG = "scalability.source"
#: A digest of where a run was read. Reading that place again replaces the run if it has changed.
_PLACE_TAG = "scalability.import_place"
_MAX_NAME_LENGTH = 250


def import_runs(writer: Writer, experiment: str, results: Results) -> None:
    """Add the runs and failed jobs that the experiment lacks. Doing it again changes nothing."""
    experiment_id = writer.ensure_experiment(experiment, experiment_tags).experiment_id
    earlier = writer.runs_tagged([experiment_id], _SOURCE_TAG, "file")
    digests = {run.tags.get(IMPORT_TAG) for run in earlier}
    by_place = {run.tags.get(_PLACE_TAG): run for run in earlier if not run.deleted}
    steady = {id(one.run): one for one in results.runs}
    records, copies = results.records, Counter[bytes]()
    failed = [one for one in records.excluded if one.kind in ("failed", "out_of_memory")]
    read: list[Run | Exclusion] = [run for run in records.runs if run.source != "recorder"]
    wanted = {}
    for found in read + failed:
        name = found.name if isinstance(found, Run) else found.run
        data = encode(_masked(found))
        copies[data] += 1  # Repeats may have the very same figures.
        wanted[_digest(data, str(copies[data]).encode())] = name, found, data
    for digest, (name, found, data) in wanted.items():
        if digest in digests:
            continue
        place = _digest(str(records.root).encode(errors="replace"), name.encode(errors="replace"))
        tags = {_SOURCE_TAG: "file", _PLACE_TAG: place, IMPORT_TAG: "unfinished"}
        run = writer.create_run(experiment_id, name[-_MAX_NAME_LENGTH:], tags)
        try:
            _fill(run, _masked(found), steady.get(id(found)), data, digest)
        except BaseException:
            with contextlib.suppress(Exception):
                run.delete()
            raise
        if (outdated := by_place.get(place)) and outdated.tags.get(IMPORT_TAG) not in wanted:
            outdated.log([], {}, {IMPORT_TAG: "replaced"})
            outdated.delete()


def _masked(found: Run | Exclusion) -> Run | Exclusion:
    if isinstance(found, Exclusion):
        return found
    return replace(found, params={key: mask_param(key, text) for key, text in found.params.items()})


def _fill(
    run: OwnRun, found: Run | Exclusion, steady: SteadyRun | None, data: bytes, digest: str
) -> None:
    with tempfile.TemporaryDirectory(prefix="scalability-") as scratch:
        (path := Path(scratch, FILE)).write_bytes(data)
        run.upload(path, FOLDER)
    now_ms = int(time.time() * 1e3)
    figures = {"world_size": found.world_size, **(_figures(steady) if steady else {})}
    points = [MetricValue(key, float(value), now_ms, 0) for key, value in figures.items() if value]
    params = {key: str(value) for key, value in _params(found).items() if value not in (None, "")}
    run.log(points, params, {IMPORT_TAG: digest})
    run.set_status(found.status if isinstance(found, Run) and not is_untimed(found) else FAILED)


def _params(found: Run | Exclusion) -> dict[str, object]:
    """Return params with the names that a recorded run's have."""
    params: dict[str, object] = {
        name: getattr(found, name) for name in ("strategy", "world_size", "workload")
    }
    layout = found.facts.layout if isinstance(found, Run) else found.layout
    params |= {f"layout.{key}": value for key, value in (asdict(layout) if layout else {}).items()}
    if isinstance(found, Run):
        of_job = ("nodes", "gpus", "gpu_model", "batch_size", "global_batch_size", "dataset_size")
        params |= {name: getattr(found.facts, name) for name in of_job}
        of_model = ("parameters", "precision", "sequence_length")
        params |= {name: getattr(found.training, name) for name in of_model}
        params["size_unit"] = "node" if found.in_nodes else None
    return params


def _figures(steady: SteadyRun) -> dict[str, float | None]:
    run, time_s = steady.run, steady.time_s
    work = {"samples": steady.sample_count, "tokens": steady.tokens, "flops": steady.flops}
    return {
        "steady_epoch_time_s": time_s if run.basis == "epoch" else None,
        "steady_step_time_s": time_s if run.basis == "step" else steady.mean("step_time_s"),
        **{f"steady_{unit}_per_s": amount and amount / time_s for unit, amount in work.items()},
        "steady_energy_wh": steady.energy_wh if run.basis in ("epoch", "step") else None,
        "peak_memory_gib": run.memory.peak_bytes and run.memory.peak_bytes / 2**30,
        "time_to_target_s": run.quality.time_to_target_s,
    }


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
