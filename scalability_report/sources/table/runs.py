"""Turn a table's rows into the runs of a study."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from scalability_profiling.errors import InputError
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.wording import listing
from scalability_report.model import (
    RATES,
    UNNAMED,
    Exclusion,
    ExclusionKind,
    Measurement,
    Records,
    Run,
    Scaling,
    assemble,
)
from scalability_report.sources.options import ReadOptions
from scalability_report.sources.table import cells, jobs, readings, target
from scalability_report.sources.table.agreement import note_disagreements
from scalability_report.sources.table.choosing import choose_layouts
from scalability_report.sources.table.files import CellGrid, frame_grid, read_grids
from scalability_report.sources.table.finding import find_tables
from scalability_report.sources.table.headers import SIZES, SPEEDS, size_in
from scalability_report.sources.table.layout import TableLayout
from scalability_report.sources.table.names import Names, fill_down
from scalability_report.sources.table.repeats import exclude_disturbed, join_epochs
from scalability_report.sources.table.row import Row, RowError
from scalability_report.sources.table.speeds import Speed, SpeedReader, choose_speed
from scalability_report.sources.table.stated import check_keys
from scalability_report.sources.table.training import add_rates, read_training
from scalability_report.sources.table.unknown import separate_unknown, settings_of

_NO_MEMORY = r"(cuda[ _]?)?(oom|out[ _-]?of[ _-]?mem(ory)?)([ _]?error)?"
_FAILURE = re.compile(rf"fail|kill|crash|error|time.?out|cancel|abort|running|{_NO_MEMORY}", re.I)
_TOTALS = re.compile(r"(grand |sub)?totals?|sum|mean|average|avg|median", re.IGNORECASE)
_SCALINGS: dict[str, Scaling] = {"strong": "strong", "weak": "weak"}


def read_table(path: Path, data: bytes, options: ReadOptions) -> Records:
    """Return the runs in a file's tables, with notes on how they were understood.

    `data` is the file's content, unpacked. Raises NoTableError if it holds no table of results,
    and InputError if it holds one that leaves something open.
    """
    records = _read_grids(path, read_grids(path, data), options, options.stated_for(path))
    return replace(records, files=(path.resolve(),))


def read_frame(frame: pd.DataFrame, options: ReadOptions) -> Records:
    """Return the runs in a DataFrame, as `read_table` does. A named index counts as columns."""
    name = Path("DataFrame")
    return _read_grids(name, [frame_grid(name, frame)], options, options.settings)


def _read_grids(
    path: Path, grids: Sequence[CellGrid], options: ReadOptions, stated: Mapping[str, str]
) -> Records:
    check_keys(options, stated)
    notes: dict[str, None] = {}
    layouts = choose_layouts(path, find_tables(path, grids, options), options, stated, notes)
    for layout in layouts:
        notes.update(dict.fromkeys(layout.notes))
    found = _read_layouts(layouts, notes)
    return replace(assemble(path.stem, path.name, found), notes=tuple(notes))


def _read_layouts(layouts: Sequence[TableLayout], notes: dict[str, None]) -> list[Run | Exclusion]:
    """Return the tables' runs, and the rows that are left out. Adds its remarks to `notes`."""
    tables = [
        [Row(layout, number, list(values), notes) for number, values in layout.rows]
        for layout in layouts
    ]
    if not any(tables):
        raise InputError(f"{layouts[0].where} has a header and no rows. Add a row for each run.")
    measured = [_measurements(rows) for rows in tables]
    names = Names([row for rows in measured for row in rows])
    read: dict[Row, Run | Exclusion] = {}
    speeds: dict[Row, list[Speed]] = {}
    faults: list[RowError] = []
    odd_batches: list[str] = []
    for layout, rows in zip(layouts, measured, strict=True):
        reader = SpeedReader(layout, rows)
        for row in rows:
            try:
                read[row], speeds[row] = _read_row(row, names, reader, odd_batches)
            except RowError as error:
                read[row] = Exclusion(row.name, error.reason)
                faults.append(error)
    if faults and not any(isinstance(item, Run) for item in read.values()):
        raise InputError(
            f"{faults[0]} No other row can be used. To read the table without a column, add "
            "--column ignore=HEADER."
        )
    if odd_batches:
        notes[
            f"In {listing(odd_batches)}, dp × micro-batch × accumulation is not the global batch. "
            "Such rows are not averaged with the others; check their batch."
        ] = None
    read, parting = separate_unknown(read)
    unknown = (h.text for layout in layouts if not layout.is_summary for h in layout.having(None))
    # Whether a quality figure is used depends on the target, so the analysis says that.
    scored = {name for run in read.values() if isinstance(run, Run) for name in run.quality.scores}
    if unused := [text for text in dict.fromkeys(unknown) if text and text not in parting | scored]:
        notes[f"These columns are not used: {listing(unused, 12)}."] = None
    note_disagreements((row, run, speeds[row]) for row, run in read.items() if isinstance(run, Run))
    for row, item in read.items():
        if isinstance(item, Exclusion) and item.kind == "failed" and target.missed_target(row):
            read[row] = _untimed_run(row, item)
    found: list[Run | Exclusion] = []
    for layout, rows in zip(layouts, tables, strict=True):
        items = [
            read.get(row) or Exclusion(row.name, f"it is no measurement (“{row.first_text:.60}”)")
            for row in rows
            if row in read or row.section != row.first_text
        ]
        found += join_epochs(items) if "epoch" in layout.columns else exclude_disturbed(items)
    return found


def _untimed_run(row: Row, tried: Exclusion) -> Run:
    """Return a row that ended before its target and has no other time, to be counted as a miss."""
    size, in_nodes = jobs.read_size(row)
    return Run(
        name=row.name,
        run_id="",
        strategy=tried.strategy or UNNAMED,
        world_size=size,
        source="table",
        basis="run",
        facts=jobs.read_facts(row, size, in_nodes, tried.layout),
        in_nodes=in_nodes,
        workload=tried.workload or "",
        wall=target.read_time_tried(row),
        quality=target.read_quality(row),
    )


def _measurements(rows: Sequence[Row]) -> list[Row]:
    """Return the rows that are neither remarks nor titles, with their sections and merged cells."""
    measured, section = [], ""
    for row, below in itertools.zip_longest(rows, rows[1:]):
        if below and _is_title(row):
            section = row.first_text
        elif not _is_remark(row):
            measured.append(row)
        row.section = section
    fill_down(measured)
    return measured


def _is_title(row: Row) -> bool:
    """Return whether the row only names the rows below it, as “FP16” or “Llama 7B” may."""
    text = row.first_text
    is_alone = sum(value != "" for value in row.values) == 1
    is_value = re.fullmatch(r"[-+\d.,: ]+", text) or size_in(text) or cells.is_missing(text)
    is_comment = text.startswith("#") or text.endswith(".") or _TOTALS.fullmatch(text.rstrip(":"))
    return is_alone and not (is_value or is_comment)


def _check_width(row: Row) -> None:
    """Raise RowError if the row's cells cannot be matched with the headers."""
    width = len(row.layout.table.headers)
    if any(value != "" for value in row.values[width:]):
        fault = (
            "has more cells than the header. If a number has a decimal comma, put it in quotes or "
            "separate with semicolons"
        )
    elif row.layout.table.grid.is_aligned and len(row.values) < width:
        fault = "has fewer cells than the header. Write - for an empty one"
    else:
        return
    message = f"{row.layout.where}, {row.name} {fault}."
    if row.layout.table.grid.separator == ",":  # Its decimal commas would split other rows too.
        raise InputError(message)
    raise RowError(message, f"it {fault}")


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
) -> tuple[Run | Exclusion, list[Speed]]:
    """Read a row as one run, and return it with the row's speeds.

    The row's name joins `odd_batches` if its batch does not multiply out.
    """
    _check_width(row)
    strategy, workload = names.strategy(row), names.workload(row)
    size, in_nodes = jobs.read_size(row)
    tried = Exclusion(row.name, "", workload=workload).at(strategy, size)
    try:
        layout = jobs.read_layout(row, size, in_nodes)
    except jobs.LayoutMismatchError as error:
        return replace(tried, reason=str(error)), []
    facts = jobs.read_facts(row, size, in_nodes, layout)
    if failure := _failure(row):
        return replace(tried, reason=failure[0], kind=failure[1], layout=facts.layout), []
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
        params=settings_of(row),
        computation_fraction=row.read("computation_fraction", row.fraction),
        computation_vs_other=row.read("computation_vs_other", row.fraction),
        energy_estimated=row.flag("energy_estimated"),
        energy_reason="the table does not give it",
        profile_reason="the table does not give it",
        training=training,
        memory=readings.read_memory(row, on_gpu=facts.gpus != 0),
        wall=target.read_wall(row),
        quality=replace(target.read_quality(row), scores=target.read_scores(row)),
    )
    run = add_rates(row, run, speeds)
    had_no_speedup = "speedup" in row.columns and not row.has("speedup")
    return (_without_speedup(run, facts) if had_no_speedup else run), speeds


def _failure(row: Row) -> tuple[str, ExclusionKind] | None:
    """Return why a row has no result and the kind of that reason, or None if it has a result."""
    said, columns = row.text("status"), row.layout.having(*SPEEDS)
    reason = f"its status is {said:.40}"
    if target.missed_target(row):  # Its steps were still timed.
        is_timed = any(row.has(header) for header in columns if header.meaning != "time_to_target")
        return None if is_timed else (reason, "failed")
    if not _FAILURE.search(said):
        if any(row.has(header) and not _FAILURE.search(row.text(header)) for header in columns):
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
