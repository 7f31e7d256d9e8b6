"""Add up a plan's runs in the centre's unit."""

from __future__ import annotations

import math
from dataclasses import dataclass

from scalability_report.analysis.plan import make_plan
from scalability_report.analysis.request import Request
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Point, Series
from scalability_report.model import UNNAMED
from scalability_report.proposal.hours import RunTime, time_run
from scalability_report.proposal.plan_file import Kind, PlanFile
from scalability_report.proposal.sizing import Sizing, size_kind


@dataclass(frozen=True)
class Row:
    """One kind of run, with its size, its time and its cost."""

    kind: Kind
    sizing: Sizing
    time: RunTime
    #: The nodes, GPUs or cores that one run is charged for.
    charged: float
    #: Of all its runs, in the centre's unit and without the margin.
    total: float
    #: Of all its runs' training.
    energy_kwh: float | None
    energy_estimated: bool
    co2_kg: float | None


@dataclass(frozen=True)
class Budget:
    """All that a proposal asks for."""

    plan: PlanFile
    results: Results
    rows: tuple[Row, ...]

    @property
    def subtotal(self) -> float:
        return math.fsum(row.total for row in self.rows)

    @property
    def total(self) -> float:
        return self.subtotal * (1 + self.plan.margin)

    @property
    def energy_kwh(self) -> float | None:
        """The energy of all rows without the margin, or None unless each has one."""
        return _sum_if_all([row.energy_kwh for row in self.rows])

    @property
    def co2_kg(self) -> float | None:
        return _sum_if_all([row.co2_kg for row in self.rows])

    @property
    def series(self) -> list[Series]:
        """The series that the rows rest on, each once."""
        return list({row.sizing.series.label: row.sizing.series for row in self.rows}.values())

    def name_of(self, series: Series) -> str:
        """Return the series' workload and strategy, or its whole label if others share them."""
        name = _plain_name(series)
        others = (*self.results.series, *self.results.measured)
        is_shared = any(_plain_name(one) == name and one.label != series.label for one in others)
        return series.label if is_shared else name

    def rows_of(self, series: Series) -> list[Row]:
        return [row for row in self.rows if row.sizing.series.label == series.label]


def _plain_name(series: Series) -> str:
    workload = series.points[0].runs[0].workload.name
    if workload and series.strategy != UNNAMED:
        return f"{workload} ({series.strategy})"
    return workload or series.strategy


def make_budget(plan: PlanFile, results: Results) -> Budget:
    """Work out every row. Raises InputError, naming a key, if the measurements do not suffice."""
    request = Request((), plan.min_efficiency, gpus_per_node=plan.gpus_per_node)
    advised = make_plan(results, request)
    rows = []
    for kind in plan.kinds:
        sizing = size_kind(kind, plan, results, advised)
        time, charged = time_run(kind, sizing), _charged(plan, sizing)
        energy_wh, is_estimate = _energy_wh(plan, sizing, time)
        energy_kwh = co2_kg = None
        if energy_wh is not None:
            energy_kwh = kind.count * energy_wh / 1000
            if plan.grid_intensity is not None:
                co2_kg = energy_kwh * plan.grid_intensity / 1000
        total = kind.count * time.hours * charged * plan.unit_factor
        rows.append(Row(kind, sizing, time, charged, total, energy_kwh, is_estimate, co2_kg))
    return Budget(plan, results, tuple(rows))


def _charged(plan: PlanFile, sizing: Sizing) -> float:
    """Return the nodes, GPUs or cores that a run of this size is charged for."""
    gpus, nodes, each, top = sizing.gpus, sizing.nodes, plan.gpus_per_node, plan.table
    if plan.unit == "gpu-hours":
        if gpus:
            return gpus
        if sizing.series.in_nodes:
            top.fail("gpus_per_node", "the source counts nodes, so GPU-hours need this key.")
        top.fail("unit", 'the measured runs used no GPU. Give "node-hours" or "core-hours".')
    if nodes is None and gpus:
        top.fail("gpus_per_node", f"the source does not give the nodes, so {plan.unit} need this.")
    if nodes is None:
        top.fail(
            "unit",
            f"{plan.unit} need the nodes, and the runs do not show how many {sizing.world_size:,} "
            "workers take. Plan a size whose nodes were recorded.",
        )
    if gpus and each and gpus > each * nodes:
        top.fail(
            "gpus_per_node",
            f"the measured jobs had {gpus / nodes:g} GPUs on a node, not {each}. Remove the key, "
            'or ask in "gpu-hours" if the centre has other nodes.',
        )
    if plan.unit == "node-hours":
        return nodes
    if plan.cores_per_node is None:
        top.fail("cores_per_node", "core-hours are nodes × their cores, so give this key.")
    return nodes * plan.cores_per_node


def _energy_wh(plan: PlanFile, sizing: Sizing, time: RunTime) -> tuple[float | None, bool]:
    """Return the energy of one run's training, and whether that is an estimate."""
    if isinstance(size := sizing.size, Point) and size.energy_wh is not None:
        return size.energy_wh * time.periods, size.energy_estimated
    if plan.assume_watts and sizing.gpus:
        return plan.assume_watts * sizing.gpus * time.training_s / 3600, True
    return None, False


def _sum_if_all(values: list[float | None]) -> float | None:
    return None if None in values else math.fsum(value or 0 for value in values)
