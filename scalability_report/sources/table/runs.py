"""Turn a table's rows into the runs of a study."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from scalability_profiling.errors import InputError
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.wording import listing
from scalability_report.model import (
    RATES,
    Exclusion,
    ExclusionKind,
    Measurement,
    Records,
    Run,
    Scaling,
    assemble,
)
from scalability_report.sources.options import ReadOptions
from scalability_report.sources.table import cells, jobs, readings
from scalability_report.sources.table.headers import SIZES, SPEEDS
from scalability_report.sources.table.layout import TableLayout, find_layout
from scalability_report.sources.table.names import Names, fill_down, unknown_settings
from scalability_report.sources.table.repeats import exclude_disturbed, join_epochs
from scalability_report.sources.table.row import Row
from scalability_report.sources.table.speeds import SpeedReader, choose_speed
from scalability_report.sources.table.training import add_rates, read_training

_NO_MEMORY = r"(cuda[ _]?)?(oom|out[ _-]?of[ _-]?mem(ory)?)([ _]?error)?"
_FAILURE = re.compile(rf"fail|kill|crash|error|time.?out|cancel|abort|running|{_NO_MEMORY}", re.I)
_TOTALS = re.compile(r"(grand |sub)?totals?|sum|mean|average|avg|median", re.IGNORECASE)
_SCALINGS: dict[str, Scaling] = {"strong": "strong", "weak": "weak"}


def read_table(path: Path, data: bytes, options: ReadOptions) -> Records:
    """Read a CSV or .xlsx table, and return its runs with notes on how it was understood."""
    layout = find_layout(path, data, options.sheet, options.decimal)
    notes: dict[str, None] = {}
    found = read_rows(layout, notes)
    unused = [header.text for header in layout.headers if header.text and header.meaning is None]
    if unused and not layout.is_summary:
        notes[f"These columns are not used: {listing(unused, 12)}."] = None
    if layout.comma_assumed:
        notes["Commas are read as decimal marks; --decimal . reads them as thousands."] = None
    records = assemble(path.stem, path.name, found)
    return replace(records, notes=tuple(notes), files=(path.resolve(),))


def read_frame(frame: pd.DataFrame, options: ReadOptions) -> Records:
    """Read a DataFrame as a table. A named index counts as columns."""
    data = frame.to_csv(index=any(frame.index.names)).encode()
    return replace(read_table(Path("DataFrame"), data, options), files=())


def read_rows(layout: TableLayout, notes: dict[str, None]) -> list[Run | Exclusion]:
    """Return a table's runs, and the rows that are left out. Adds its remarks to `notes`."""
    rows = [Row(layout, number, values, notes) for number, values in layout.rows]
    if not rows:
        raise InputError(f"{layout.where} has a header and no rows. Add a row for each run.")
    measured = {row.name: row for row in rows if not _is_remark(row)}
    for row in measured.values():
        if any(value != "" for value in row.values[len(layout.headers) :]):
            raise InputError(
                f"{layout.where}, {row.name} has more cells than the header. If a number "
                "has a decimal comma, put it in quotes or separate with semicolons."
            )
    fill_down(measured.values())
    names, speeds = Names(layout, [*measured.values()]), SpeedReader(layout, [*measured.values()])
    odd_batches: list[str] = []
    found = [
        _read_row(row, names, speeds, odd_batches)
        if row.name in measured
        else Exclusion(row.name, f"it is no measurement (“{row.first_text:.60}”)")
        for row in rows
    ]
    if odd_batches:
        rows[0].note(
            f"In {listing(odd_batches)}, dp × micro-batch × accumulation is not the global batch. "
            "Such rows are not averaged with the others; check their batch."
        )
    return join_epochs(found) if "epoch" in layout.columns else exclude_disturbed(found)


def _is_remark(row: Row) -> bool:
    """Return whether the row is a comment, a footnote or a total."""
    filled = [value for value in row.values if value != ""]
    if row.first_text.startswith("#") or _TOTALS.fullmatch(row.first_text.rstrip(":")):
        return True
    texts = [str(row.cell(meaning)) for meaning in (*SIZES, *SPEEDS)]
    worded = len(filled) <= 2 and not any(re.match(r"[-+.]?\d", text) for text in texts)
    return worded and bool(re.search(r"[:.] |\w \w+ \w", " ".join(map(str, filled))))


def _read_row(
    row: Row, names: Names, reader: SpeedReader, odd_batches: list[str]
) -> Run | Exclusion:
    """Read a row as one run. Its name joins `odd_batches` if its batch does not multiply out."""
    strategy, workload = names.strategy(row), names.workload(row)
    size, in_nodes = jobs.read_size(row)
    tried = Exclusion(row.name, "", workload=workload).at(strategy, size)
    try:
        layout = jobs.read_layout(row, size, in_nodes)
    except jobs.LayoutMismatchError as error:
        return replace(tried, reason=str(error))
    facts = jobs.read_facts(row, size, in_nodes, layout)
    if failure := _failure(row):
        return replace(tried, reason=failure[0], kind=failure[1], layout=facts.layout)
    speeds = reader.read(row)
    training = read_training(row, facts, speeds)
    speed = choose_speed(row, speeds, facts, training)
    if not (row.layout.is_summary or jobs.batch_multiplies_out(facts)):
        odd_batches.append(row.name)
        if speed.basis in RATES:  # A throughput holds whichever of the two batches is right.
            facts = replace(facts, global_batch_size=None)
            training = replace(training, tokens_per_step=None)
    measurement = Measurement(
        speed.time_s,
        number=row.read("epoch", lambda cell: int(cells.quantity(cell, ".")[0])) or 0,
        step_time_s=next((s.time_s for s in (speed, *speeds) if s.meaning == "step_time"), None),
        energy_wh=readings.read_energy_wh(row, speed.basis),
        utilization_pct=readings.read_utilization_pct(row),
        scaled_up=row.flag("scaled_up"),
    )
    run = Run(
        name=row.name,
        run_id=row.text("repeat"),
        strategy=strategy,
        world_size=size,
        source="table",
        basis=speed.basis,
        settled=measurement,
        facts=facts,
        in_nodes=in_nodes,
        workload=workload,
        scaling=_SCALINGS.get(row.text("scaling").casefold()),
        repeats=row.count("runs") or 1,
        time_std_s=row.read(f"{speed.basis}_time_std", row.plain) if row.has("runs") else None,
        params=unknown_settings(row),
        computation_fraction=row.read("computation_fraction", row.fraction),
        computation_vs_other=row.read("computation_vs_other", row.fraction),
        energy_estimated=row.flag("energy_estimated"),
        energy_reason="the table does not give it",
        profile_reason="the table does not give it",
        training=training,
        memory=readings.read_memory(row, on_gpu=facts.gpus != 0),
    )
    run = add_rates(row, run, speeds)
    had_no_speedup = "speedup" in row.columns and not row.has("speedup")
    return _without_speedup(run, facts) if had_no_speedup else run


def _failure(row: Row) -> tuple[str, ExclusionKind] | None:
    """Return why a row has no result and the kind of that reason, or None if it has a result."""
    said, columns = row.text("status"), row.layout.having(*SPEEDS)
    reason = f"its status is {said:.40}"
    if not _FAILURE.search(said):
        if any(map(row.has, columns)):
            return None
        telling = [*columns, *row.layout.having("memory", "mfu")]
        header = next((h for h in telling if _FAILURE.search(row.text(h))), columns[0])
        missing = f"its “{header.text}” is {row.text(header) or 'empty'}"
        reason, said = f"{reason}, and {missing}" if said else missing, row.text(header)
    if re.fullmatch(_NO_MEMORY, said, re.IGNORECASE):
        return reason, "out_of_memory"
    return reason, "unfinished" if said.casefold() == "running" else "failed"


def _without_speedup(run: Run, facts: JobFacts) -> Run:
    """Return a run of our own summary as it was recorded, so that it again gets no speedup."""
    if run.basis == "step" and not (facts.global_batch_size or run.training.tokens_per_step):
        return replace(run, source="recorder")
    return replace(run, facts=replace(facts, independent=True))
