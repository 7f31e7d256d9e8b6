"""Read a study's axes, and work out which of their combinations can run at each size."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scalability_profiling.errors import InputError
from scalability_profiling.shared.layout import (
    DEGREES,
    LAYOUT_KEYS,
    complete_layout,
    parse_layout,
)
from scalability_profiling.shared.wording import counted, listing, suggest
from scalability_report.launch.placeholders import NODE_NAMES, fill
from scalability_report.launch.spec import Combination, Value
from scalability_report.settings_table import Flag, SettingsTable, holder

AXIS_KEYS = ("axes", "skip", "layout", "global_batch")

_RESERVED = ("workers", "repeat", "strategy", "global_batch", *NODE_NAMES)
#: The most combinations that are looked at, over all sizes.
_MAX_COMBINATIONS = 200_000
_MAX_VALUE_LENGTH, _MAX_GLOBAL_BATCH = 60, 10**9
_MISFIT_SIZE, _MISFIT_BATCH = "not a divisor of the size", "not a divisor of the global batch"

_Lists = dict[str, list[Value]]


@dataclass(frozen=True)
class Grid:
    """What a strategy runs at each size."""

    combinations: dict[int, tuple[Combination, ...]]
    #: A sentence for each size at which combinations are skipped.
    skipped: tuple[str, ...] = ()
    #: The settings that all jobs share, in words, so that a change to them is noticed.
    settings: tuple[str, ...] = ()


def read_grid(tables: Sequence[SettingsTable], workers: Sequence[int]) -> Grid:
    """Return a strategy's combinations. A later table adds to `axes` and `skip`.

    Raises InputError if a setting is bad, or if no combination can run at any size.
    """
    axes, layout_table = _axes(tables), holder(tables, "layout")
    global_batch = holder(tables, "global_batch").count("global_batch", _MAX_GLOBAL_BATCH)
    layout = layout_table.get("layout")
    if isinstance(layout, dict):
        layout = ",".join(f"{key}={value}" for key, value in layout.items())
    rules = _rules(tables, axes)
    if not (axes or rules or global_batch) and layout is None:
        return Grid({size: (Combination(),) for size in workers})
    axes_table = holder(tables, "axes")
    if math.prod(map(len, axes.values())) * len(workers) > _MAX_COMBINATIONS:
        axes_table.fail("axes", f"they give more than {_MAX_COMBINATIONS:,} combinations.")
    choices = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
    combinations, skipped = {}, []
    for size in workers:
        stated = _stated_layout(layout_table, layout, size, axes)
        found = [_combine(choice, stated, size, global_batch, rules) for choice in choices]
        combinations[size] = tuple(one for one in found if isinstance(one, Combination))
        if reasons := Counter(one for one in found if isinstance(one, str)):
            if not axes and _MISFIT_BATCH in reasons:
                holder(tables, "global_batch").fail(
                    "global_batch", f"the replicas' batches at size {size} do not add up to it."
                )
            why = "; ".join(f"{reason}: {count:,}" for reason, count in reasons.items())
            skipped.append(
                f"at {counted(size, 'worker')}, {reasons.total():,} of "
                f"{counted(len(found), 'combination')} ({why})"
            )
    if not any(combinations.values()):
        axes_table.fail("axes", f"nothing is left to run. Skipped {listing(skipped)}.")
    settings = {"layout": layout, "global-batch": global_batch}
    words = tuple(f"--{key}={value}" for key, value in settings.items() if value)
    return Grid(combinations, tuple(skipped), words)


def _combine(
    choice: Mapping[str, Value],
    stated: Mapping[str, int],
    size: int,
    global_batch: int | None,
    rules: Sequence[_Lists],
) -> Combination | str:
    """Return one choice of the axes' values with what follows from it, or why it is skipped."""
    layout = {**stated, **{key: int(choice[key]) for key in LAYOUT_KEYS if key in choice}}
    try:
        dp = complete_layout(layout, size).dp
    except InputError:
        return _MISFIT_SIZE
    derived = {"dp": dp}
    if global_batch:
        given = {key: layout[key] for key in ("micro_batch", "accumulation") if key in layout}
        rest, left_over = divmod(global_batch, dp * math.prod(given.values()))
        if left_over or (len(given) > 1 and rest > 1):
            return _MISFIT_BATCH
        if given:  # Either of the two settles the other.
            layout = {"micro_batch": rest, "accumulation": rest, **layout}
        derived["global_batch"] = global_batch
    values = {**derived, **layout, **choice}
    known = {"workers": size, **dict.fromkeys(DEGREES, 1), **values}
    if any(all(known.get(key) in listed for key, listed in rule.items()) for rule in rules):
        return "listed under skip"
    return Combination(dict(choice), layout, values)


def _stated_layout(table: SettingsTable, text: object, size: int, axes: _Lists) -> dict[str, int]:
    """Return the values of `layout` at one size. Raises InputError if they do not fit the size."""
    if text is None:
        return {}
    try:
        stated = parse_layout(fill(str(text), {"workers": size}, strict=True))
        if twice := sorted(stated.keys() & axes.keys()):
            raise InputError(f"{twice[0]} is also an axis. Give it in one place.")
        if "dp" in stated and axes.keys() & set(DEGREES):  # An axis takes the ranks that are left.
            degrees = math.prod(stated.get(key, 1) for key in DEGREES)
            if size % degrees:
                complete_layout(stated, size)
        else:
            complete_layout(stated, size)
    except InputError as error:
        table.fail("layout", str(error))
    return stated


def _axes(tables: Sequence[SettingsTable]) -> _Lists:
    """Return each axis's values. A flag replaces the file's axis of the same name."""
    axes: _Lists = {}
    for table in (one.table("axes") for one in tables):
        axes |= {name: _axis(table, name, name, given) for name, given in table.values.items()}
    flagged: _Lists = {}
    for text in tables[0].flags.get("axes", Flag("", ())).value:
        name, _, values = text.partition("=")
        name = name.strip().replace("-", "_")
        if name in flagged:
            tables[0].fail(
                "axes", f"{name} is given twice. List its values once, as in {name}=1,2."
            )
        flagged[name] = _axis(tables[0], "axes", name, values.split(","))
    return axes | flagged


def _axis(table: SettingsTable, key: str, name: str, given: object) -> list[Value]:
    """Check one axis, and return its distinct values. Errors name `key`."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,39}", name):
        table.fail(key, f"an axis's name holds letters, digits and _, unlike {name!r:.60}.")
    if name in _RESERVED:
        table.fail(key, f"{name} is a placeholder already. Give the axis another name.")
    if name.lower() in LAYOUT_KEYS and name not in LAYOUT_KEYS:
        table.fail(key, f"write {name.lower()}, so that it counts as part of the layout.")
    values = _values(table, key, name, given)
    for value in values if name in LAYOUT_KEYS else []:
        try:
            parse_layout({name: value})
        except InputError as error:
            table.fail(key, str(error))
    return list(dict.fromkeys(int(value) if name in LAYOUT_KEYS else value for value in values))


def _values(table: SettingsTable, key: str, name: str, given: object) -> list[Value]:
    """Return a value or a list of them as whole numbers and texts, alike for a file and a flag."""
    listed = given if isinstance(given, list) else [given]
    texts = [str(one).lower() if isinstance(one, bool) else str(one).strip() for one in listed]
    are_words = all(0 < len(text) <= _MAX_VALUE_LENGTH and text.isprintable() for text in texts)
    if not (listed and are_words and all(isinstance(one, str | int | float) for one in listed)):
        example = f"{name}=1,2" if key in table.flags else f"{name} = [1, 2]"
        table.fail(
            key, f"give numbers, or texts of up to {_MAX_VALUE_LENGTH} characters, as in {example}."
        )
    return [int(text) if re.fullmatch(r"0|[1-9][0-9]*", text) else text for text in texts]


def _rules(tables: Sequence[SettingsTable], axes: _Lists) -> list[_Lists]:
    """Return the rules of `skip`. A combination is skipped if it has a listed value of each key."""
    names = list(dict.fromkeys([*axes, "workers", *DEGREES, "micro_batch", "accumulation"]))
    rules = []
    for table in tables:
        given = table.get("skip")
        if "skip" in table.flags:
            given = [dict(pair.partition("=")[::2] for pair in text.split(",")) for text in given]
        if given is None:
            continue
        if not (isinstance(given, list) and all(one and isinstance(one, dict) for one in given)):
            table.expected("skip", "a list of tables, such as [{ pp = [2, 4], zero = 3 }]")
        for rule in given:
            for name in sorted(rule.keys() - set(names)):
                table.fail("skip", f"there is no axis {name!r:.60}. {suggest(name, names, 'axes')}")
            rules.append({name: _values(table, "skip", name, rule[name]) for name in rule})
    return rules
