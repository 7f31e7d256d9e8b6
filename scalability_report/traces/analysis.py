"""The traces of a job, read and compared."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_profiling.shared.forking import forked_map
from scalability_profiling.shared.processes import usable_cores
from scalability_profiling.shared.wording import counted, listing, named, percent
from scalability_report.traces.held import TraceVerdict, judge
from scalability_report.traces.matching import Waiting, split_waiting
from scalability_report.traces.ranks import RankTrace, reduce_file

MAX_PROCESSES = 16
#: Below this many bytes in all, starting processes costs more than it saves.
PARALLEL_FROM_BYTES = 2**20
#: A warning is given if more than this share of the communication time could not be matched.
_MOST_UNMATCHED_SHARE = 0.25


@dataclass(frozen=True)
class Findings:
    """The traces that could be read, and what comparing their ranks showed."""

    #: Sorted by job size and rank. Each has a rank, stated or assumed.
    traces: list[RankTrace]
    #: The files that could not be read, each with the reason.
    skipped: list[tuple[Path, str]]
    world_size: int | None
    missing_ranks: list[int]
    #: None where the ranks cannot be compared.
    waiting: Waiting | None
    verdict: TraceVerdict | None
    warnings: list[str]


def examine(paths: Sequence[Path], progress: Callable[[int, int], None] | None) -> Findings:
    """Read the traces at these paths and compare their ranks. Raises InputError if none is read.

    `progress` is called after each file, with the number of files done and the number in all.
    """
    files = _find_files(paths)
    traces, skipped = [], []
    for done, (path, result) in enumerate(zip(files, _reduce_all(files), strict=True), start=1):
        if isinstance(result, str):
            skipped.append((path, result))
        else:
            traces.append(result)
        if progress:
            progress(done, len(files))
    if not traces:
        reasons = "".join(f"\n  {path}: {reason}" for path, reason in skipped[:10])
        raise InputError(
            "No trace could be read. Write them with torch.profiler's export_chrome_trace."
            + reasons
        )
    warnings = [f"{path} is left out: {reason}." for path, reason in skipped]
    warnings += _about_traces(traces)
    numbered = _numbered(traces)
    sizes = {trace.origin.world_size for trace in traces} - {None}
    world_size = sizes.pop() if len(sizes) == 1 else None
    missing = sorted(set(range(world_size or 0)) - {trace.rank for trace in numbered})
    if missing:
        warnings.append(
            f"{named(missing).capitalize()} of {world_size} "
            f"{'is' if len(missing) == 1 else 'are'} missing."
            + (" Waiting for a missing rank is counted as transfer." if len(traces) > 1 else "")
        )
    waiting = None
    if len(traces) > 1 and (doubt := why_not_one_job(numbered)):
        warnings.append(f"The ranks are not compared, because {doubt}.")
    elif len(by_rank := group_by_rank(numbered)) > 1:
        waiting = split_waiting(by_rank)
        if not waiting.matches:
            waiting = None
            warnings.append(
                "No symmetric collective could be matched across ranks: there is none, they are of "
                "different steps, or of groups that the traces do not name."
            )
        elif (share := _unmatched_share(waiting)) > _MOST_UNMATCHED_SHARE:
            warnings.append(
                f"{percent(share, 0)} % of the communication time is not split into transfer and "
                "waiting: it is point-to-point, one-sided, or not in every trace."
            )
    verdict = judge(group_by_rank(numbered), waiting) if waiting else None
    return Findings(numbered, skipped, world_size, missing, waiting, verdict, warnings)


def why_not_one_job(traces: Sequence[RankTrace]) -> str | None:
    """Return why these traces cannot be of one job, as part of a sentence, or None if they can."""
    if len(sizes := {trace.origin.world_size for trace in traces}) > 1:
        return f"they are of jobs of different sizes ({listing(sorted(filter(None, sizes)))})"
    devices = {trace.origin.gpu_model or "GPU" if trace.on_device else "CPU" for trace in traces}
    if len(devices) > 1 and None in sizes:
        return f"they state no job, and ran on different devices ({listing(sorted(devices))})"
    for rank, some in group_by_rank(traces).items():
        steps = [step.number for trace in some for step in trace.steps]
        if len(some) > 1 and (len(set(steps)) < len(steps) or not all(t.steps for t in some)):
            return f"{some[0].path} and {some[1].path} are both of rank {rank}"
    return None


def _unmatched_share(waiting: Waiting) -> float:
    unmatched_ns = sum(own.unmatched_ns for own in waiting.ranks.values())
    matched_ns = sum(own.transfer_ns + own.waiting_ns for own in waiting.ranks.values())
    return unmatched_ns / max(unmatched_ns + matched_ns, 1)


def group_by_rank(traces: Sequence[RankTrace]) -> dict[int, list[RankTrace]]:
    """Return each rank's traces, in the order given."""
    ranks: dict[int, list[RankTrace]] = {}
    for trace in traces:
        ranks.setdefault(trace.rank or 0, []).append(trace)
    return ranks


def _find_files(paths: Sequence[Path]) -> list[Path]:
    """Return the files that were named and the traces in the folders, each once."""
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"There is no file or folder {path}. Name traces, or their folder.")
        found = [path] if not path.is_dir() else sorted(_traces_under(path))
        if not found:
            raise InputError(f"{path} holds no .json or .json.gz file. Name the traces' folder.")
        for file in found:
            files.setdefault(file.resolve(), file)
    if not files:
        raise InputError("Name at least one trace, or a folder of them.")
    return list(files.values())


def _traces_under(folder: Path) -> Iterator[Path]:
    """Yield the files under a folder that may be traces.

    Folders that cannot be listed are yielded too, so that each is named as unreadable.
    """
    refusals: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=refusals.append):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            path = Path(parent, name)
            if name.lower().endswith((".json", ".gz")) and name[0] != "." and not path.is_fifo():
                yield path
    yield from (Path(error.filename) for error in refusals)


def _reduce_all(files: list[Path]) -> Iterator[RankTrace | str]:
    """Yield each file's trace or the reason why it is unusable, in parallel if they are large."""
    is_large = sum(path.stat().st_size for path in files if path.exists()) >= PARALLEL_FROM_BYTES
    return forked_map(reduce_file, files, min(usable_cores(), MAX_PROCESSES) if is_large else 1)


def _numbered(traces: list[RankTrace]) -> list[RankTrace]:
    """Return the traces by job size and rank. One that names no rank gets the lowest free one."""
    taken = {trace.rank for trace in traces}
    free = (rank for rank in range(2 * len(traces)) if rank not in taken)
    numbered = [
        replace(t, rank=next(free), rank_assumed=True) if t.rank is None else t for t in traces
    ]
    return sorted(
        numbered,
        key=lambda trace: (
            trace.origin.world_size or 0,
            trace.rank,
            [s.number for s in trace.steps[:1]],
        ),
    )


def _about_traces(traces: list[RankTrace]) -> Iterator[str]:
    """Yield warnings about traces that name no rank, have no GPU work, or cover several GPUs."""

    def names(some: list[RankTrace]) -> str:
        return listing((trace.path.name for trace in some), 3)

    if len(traces) > 1 and (unnamed := [trace for trace in traces if trace.rank is None]):
        yield f"No rank is stated in {names(unnamed)}, so ranks are given in the order of files."
    if on_host := [trace for trace in traces if not trace.on_device]:
        yield (
            f"There is no GPU work in {names(on_host)}, so the figures are those of CPU operators. "
            "For a GPU job, profile with ProfilerActivity.CUDA."
        )
    for trace in traces:
        if trace.origin.devices > 1:
            yield (
                f"{trace.path.name} has kernels of {counted(trace.origin.devices, 'GPU')}. An "
                "instant counts as busy when any of them is."
            )
