"""Find why a job died, hung or was slow. Figures and MLflow are imported when needed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from scalability_profiling.errors import InputError
from scalability_report.diagnosis.examination import TESTS, Examination, examine
from scalability_report.diagnosis.layout import config
from scalability_report.diagnosis.output.export import as_data
from scalability_report.diagnosis.output.steps import next_steps
from scalability_report.diagnosis.output.verdicts import headline
from scalability_report.diagnosis.readers import Reading, read_files
from scalability_report.diagnosis.readers.recorded import read_run
from scalability_report.endings import Transcript

__all__ = ["Diagnosis", "diagnose"]

PathLike = str | os.PathLike[str]


def diagnose(
    paths: PathLike | Iterable[PathLike] = (),
    *,
    run: str | None = None,
    experiment: str | None = None,
    tracking_uri: str | None = None,
    config_path: PathLike | None = None,
    tp: int | None = None,
    pp: int | None = None,
    dp: int | None = None,
    world_size: int | None = None,
    test_type: str = "all",
    progress: Callable[[int, int], None] | None = None,
) -> Diagnosis:
    """Diagnose a job's output, logs, dumps or spool, or the MLflow run with the name or id `run`.

    `tp`, `pp`, `dp` and `world_size` override the sizes in `config_path`, which is by default a
    `config.yaml` among the logs. Without either, the layout is inferred. Raises InputError for bad
    input.
    """
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    given = [Path(path).expanduser() for path in listed]
    if test_type not in TESTS:
        raise InputError(f"The test type must be one of {', '.join(TESTS)}, not “{test_type}”.")
    if bool(given) == (run is not None) or (given and (experiment or tracking_uri)):
        raise InputError(
            "Give either a path to logs, dumps or a spool, or --run NAME for a run in MLflow."
        )
    flags = config.Stated(tp, pp, dp, world_size)
    stated = (
        config.read_config(Path(config_path).expanduser()) if config_path else config.beside(given)
    )
    if run is None:
        read = read_files(given, progress)
    else:
        read = Reading([read_run(run, tracking_uri, experiment)], Transcript())
    found = examine(read.evidence, replace(stated, **flags.known), test_type, read.output)
    return Diagnosis(replace(found, warnings=[*found.warnings, *read.warnings]))


class Diagnosis:
    """What `diagnose` found, which can be printed, saved or read as data."""

    def __init__(self, found: Examination) -> None:
        self._found = found

    @property
    def verdict(self) -> str:
        """The verdict in one line, which names the rank at fault if one was found."""
        return headline(self._found)

    @property
    def next_steps(self) -> list[str]:
        """What to do about the verdict, the most useful step first."""
        return next_steps(self._found)

    @property
    def warnings(self) -> list[str]:
        """Warnings about skipped lines, gaps, missing ranks and other doubts."""
        return list(self._found.warnings)

    def to_dict(self) -> dict[str, Any]:
        """Return the data that `scalability diagnose --json` prints."""
        return as_data(self._found)

    def to_text(self, *, verbose: bool = False) -> str:
        """Return the diagnosis as text for a terminal."""
        from scalability_report.diagnosis.output.compose import compose
        from scalability_report.render.terminal import format_document

        return format_document(compose(self._found, verbose=verbose))

    def __str__(self) -> str:
        return self.to_text()

    def save(self, out: PathLike, *, verbose: bool = False) -> list[Path]:
        """Write diagnosis.html and its PNG figures to the folder `out`, and return their paths."""
        from scalability_report.diagnosis.output.drawing import write_page

        return write_page(self._found, Path(out).expanduser(), verbose=verbose)
