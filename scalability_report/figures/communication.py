"""The figures of a study's collectives."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from scalability_profiling.shared.job.holding import Lateness
from scalability_profiling.shared.job.traffic import Traffic
from scalability_profiling.shared.wording import byte_size, counted, printable
from scalability_report.analysis.communication import traffic_of, transfer_and_waiting_s
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import size_label
from scalability_report.analysis.series import group_by
from scalability_report.figures.charts import Chart
from scalability_report.figures.curves import plain_number
from scalability_report.figures.heat import draw_heat
from scalability_report.figures.stacks import Stack, draw_stacks
from scalability_report.figures.style import WIDTH_IN, add_legend, look_for, new_figure
from scalability_report.model import Ceiling

BANDWIDTH = "bus_bandwidth_plot"
WAITING = "transfer_vs_waiting_plot"
LATENESS = "lateness_heat_map"

#: The most lines in the bandwidth plot, and the most series in the lateness heat map.
MAX_LINES, MAX_PANELS = 12, 4


def plan_communication_charts(results: Results) -> list[Chart]:
    """Return the charts of bandwidth, waiting and lateness that the study has data for."""
    return [
        chart for chart in (_bandwidth(results), _waiting(results), _lateness(results)) if chart
    ]


def _bandwidth(results: Results) -> Chart | None:
    lines: dict[str, list[Traffic]] = {}
    for series, point in results.points:
        rated = (one for one in traffic_of(point) if one.busbw_gb_s)
        whose = f"{series.label}, " if len(results.series) > 1 else ""
        for (name, size), same in group_by(rated, lambda t: (t.operation, t.group_size)).items():
            groups = "" if size == point.world_size else f", groups of {size}"
            lines[f"{name}, {whose}{series.size_words(point.world_size)}{groups}"] = same
    if not lines and not results.ceilings:
        return None
    kept = sorted(lines, key=lambda label: -sum(t.time_s or 0 for t in lines[label]))[:MAX_LINES]
    caption = "Bus bandwidth of the transfers against message size, on logarithmic axes."
    if len(lines) > MAX_LINES:
        caption += f" These are the {MAX_LINES} of {len(lines)} kinds that took longest."
    if results.ceilings:
        caption += " Dashed lines are the fabric's ceiling, as nccl-tests measured it."
    if not lines:
        caption += " The runs have no timed collectives to compare with it."
    shown = {label: lines[label] for label in lines if label in kept}
    return Chart(BANDWIDTH, caption, functools.partial(_draw_bandwidth, shown, results.ceilings))


def _draw_bandwidth(
    lines: dict[str, list[Traffic]], ceilings: Sequence[Ceiling]
) -> tuple[Figure, Axes]:
    figure, (axes,) = new_figure("Bus bandwidth by message size")
    entries: list[tuple[Artist, str]] = []
    for index, (label, traffic) in enumerate(lines.items()):
        look = look_for(label, index)
        sizes, rates = [t.size_bytes for t in traffic], [t.busbw_gb_s or 0 for t in traffic]
        entries.append(
            (axes.plot(sizes, rates, color=look.colour, marker=look.marker, lw=1)[0], label)
        )
    for index, ceiling in enumerate(ceilings):
        dashes = (0, (4, 1.5, *(1, 1.5) * (index // 2)))
        line = Line2D(
            *zip(*ceiling.points, strict=True),
            color=("black", "#8c8c8c")[index % 2],
            lw=1,
            ls=dashes,
        )
        ranks = f", {counted(ceiling.group_size, 'GPU')}" if ceiling.group_size else ""
        entries.append((axes.add_line(line), f"nccl-tests: {ceiling.operation}{ranks}"))
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.autoscale_view()
    low, high = axes.get_xlim()
    axes.set_xlim(low / 2, high * 2)
    axes.xaxis.set_major_locator(LogLocator(base=2, numticks=9))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: byte_size(size)))
    low, high = axes.get_ylim()
    axes.set_ylim(low / 2, high * 2)
    axes.yaxis.set_major_locator(
        LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,), numticks=15)
    )
    axes.yaxis.set_major_formatter(FuncFormatter(plain_number))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set(xlabel="Size of the full buffer", ylabel="Bus bandwidth (GB/s)")
    axes.grid(visible=True)
    add_legend(figure, entries)
    return figure, axes


def _waiting(results: Results) -> Chart | None:
    stacks = [
        Stack(series.label, point.world_size, [100 * part_s / point.time_s for part_s in parts_s])
        for series, point in results.points
        if (parts_s := transfer_and_waiting_s(point))
    ]
    caption = (
        "The steady time in which a collective was under way, as the mean over ranks, whether or "
        "not computation hid it. Waiting is a call's duration less the shortest among its peers."
    )
    draw = functools.partial(
        draw_stacks,
        stacks,
        {"transfer": "#D55E00", "waiting for peers": "#F0C674"},
        title="Transfer and waiting",
        x_label="Share of the time (%)",
        y_label=size_label(results.series),
    )
    return Chart(WAITING, caption, draw) if stacks else None


def _lateness(results: Results) -> Chart | None:
    panels = {}
    for series in results.series:
        runs = [steady.run for point in series.points for steady in point.runs]
        if (run := next((run for run in reversed(runs) if run.lateness), None)) and run.lateness:
            panels[f"{series.label}, {series.size_words(run.world_size)}"] = run.lateness
    caption = (
        "How long after the first of its group each rank reached a collective, in the last run at "
        "each series' largest size. A straggler is a dark band. Grey is time without a reading, "
        "as between the samples of a long job. Where a row holds several ranks, it shows the "
        "latest."
    ) + (f" These are the first {MAX_PANELS} series." if len(panels) > MAX_PANELS else "")
    shown = dict(list(panels.items())[:MAX_PANELS])
    return Chart(LATENESS, caption, functools.partial(_draw_lateness, shown)) if panels else None


def _draw_lateness(panels: dict[str, Lateness]) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(WIDTH_IN, 0.6 + 1.8 * len(panels)), layout="constrained")
    all_axes = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, (title, one) in zip(all_axes, panels.items(), strict=True):
        scope = " in the profiled steps" if one.from_profile else ""
        axes.set_title(printable(f"Lateness{scope}: {title[:60]}"), parse_math=False)
        draw_heat(axes, one.values_s * 1000, one.ranks, one.length_s, "ms per collective")
    all_axes[-1].set_xlabel("Training time (s)")
    return figure, all_axes[0]
