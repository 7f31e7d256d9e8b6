"""The logger's two tables, laid out as DeepSpeed's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import fmean

from scalability_profiling.comms.helpers import convert_size
from scalability_profiling.comms.ledger import LedgerEntry

Entries = Mapping[tuple[str, int], LedgerEntry]

_START = ("Comm. Op", "Message Size", "Count")


def trimmed_mean(values: Sequence[float]) -> float | None:
    """Return the mean without a tenth of the values at each end, or None if there are none."""
    dropped = round(len(values) / 10)
    return fmean(sorted(values)[dropped : len(values) - dropped]) if values else None


def summary_table(entries: Entries) -> str:
    """Return the table of each operation's count, latency and bandwidths, by size."""
    heads = ("Total Latency(ms)", "Avg Latency(ms)", "tput_avg (Gbps)", "busbw_avg (Gbps)")
    figures = {
        key: [entry.total_ms if entry.timed else None, *map(trimmed_mean, entry.public[1:])]
        for key, entry in entries.items()
    }
    lines = _lines(heads, entries, figures)
    if untimed := sum(entry.public[0] - entry.timed for entry in entries.values()):
        lines.append(f"{untimed:,} call(s) are counted, but their end was not seen.")
    return "\n".join(lines)


def straggler_table(entries: Entries, everyone: Sequence[Mapping[Hashable, float]]) -> str:
    """Return the table that splits rank 0's latencies into transfer and waiting for others.

    `everyone` holds each rank's latencies by call, in ms. A call's transfer time is the least that
    any rank took for it.
    """
    heads = ("Total comm lat(ms)", "Total straggler(ms)", "Avg comm lat(ms)", "Avg straggler(ms)")
    least: dict[Hashable, tuple[float, int]] = {}
    for rank, latencies in enumerate(everyone):
        for identity, latency in latencies.items():
            if identity not in least or latency < least[identity][0]:
                least[identity] = (latency, rank)
    figures: dict[tuple[str, int], list[float | None]] = {}
    sampled = False
    for key, entry in entries.items():
        calls = zip(entry.identities, entry.public[1], strict=True)
        pairs = [(own, *least[identity]) for identity, own in calls if identity in least]
        if not pairs:
            figures[key] = [None] * 4
            continue
        sampled |= len(pairs) < entry.timed
        scale = entry.total_ms / (sum(own for own, _, _ in pairs) or 1)
        transfers, waits = [low for _, low, _ in pairs], [own - low for own, low, _ in pairs]
        figures[key] = [
            sum(transfers) * scale,
            sum(waits) * scale,
            trimmed_mean(transfers),
            trimmed_mean(waits),
        ]
    lines = ["Breakdown with straggler effect", *_lines(heads, entries, figures)]
    lines.append("These are rank 0's calls.")
    caused: Counter[tuple[int, int]] = Counter()
    for rank, latencies in enumerate(everyone):
        for identity, latency in latencies.items():
            caused[rank, least[identity][1]] += round((latency - least[identity][0]) * 1000)
    if any(waited > 0 for waited in caused.values()):
        (waiter, rank), waited_us = caused.most_common(1)[0]
        lines.append(
            f"Of all ranks, rank {waiter} waited most for rank {rank}: {waited_us / 1e3:.2f} ms."
        )
    if sampled:
        lines.append("Totals are split in the proportion of the latest calls.")
    return "\n".join(lines)


def _lines(
    heads: Sequence[str], entries: Entries, figures: Mapping[tuple[str, int], list[float | None]]
) -> list[str]:
    lines, previous = [_line((*_START, *heads))], None
    for (name, size), entry in entries.items():
        if name != previous:
            lines.append(name)
        previous = name
        cells = ("n/a" if value is None else f"{value:.2f}" for value in figures[name, size])
        lines.append(_line(("", convert_size(size), str(entry.public[0]), *cells)))
    return lines


def _line(cells: Iterable[str]) -> str:
    return "".join(f"{cell:<19} " for cell in cells).rstrip()
