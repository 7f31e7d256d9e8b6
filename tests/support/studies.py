"""Synthetic runs, for the analysis and the report."""

import itertools

from scalability_profiling.shared.job.facts import JobFacts
from scalability_report import Study
from scalability_report.analysis.results import AnalysisOptions
from scalability_report.model import Measurement, Run, assemble
from scalability_report.report.prose import method

_IDS = itertools.count()


def make_run(size, time_s, strategy="ddp", *, batch=None, dataset=None, gpu=None, **fields):
    """`time_s` is a list of epochs, or the time of each steady epoch after a slow first one."""
    times_s = time_s if isinstance(time_s, list) else [time_s + 30, time_s, time_s]
    energy_wh = fields.pop("energy_wh", None)
    utilization = 80 if energy_wh else None
    number = next(_IDS)
    facts = JobFacts(
        batch_size=batch,
        global_batch_size=batch and batch * size,
        dataset_size=dataset,
        samples_per_epoch=dataset,
        gpu_model=gpu,
    )
    epochs = tuple(
        Measurement(t, i, energy_wh=energy_wh, utilization_pct=utilization)
        for i, t in enumerate(times_s)
    )
    fields = {"name": f"run-{number}", "epochs": epochs, "facts": facts, **fields}
    return Run(run_id=f"{number:08x}", strategy=strategy, world_size=size, **fields)


def make_study(*runs, title="synthetic", **options):
    return Study(assemble(title, "synthetic data", runs), AnalysisOptions(**options))


def energy_method(study):
    """What the report's Method section says about energy."""
    return next(item.text for item in method(study._results) if item.lead == "Energy.")
