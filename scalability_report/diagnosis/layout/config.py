"""The layout that a user states, in flags or in Megatrace's `config.yaml`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.nesting import TooDeepError, check_yaml_depth
from scalability_report.decoding import decode_text, read_limited
from scalability_report.diagnosis.evidence import MAX_WORLD_SIZE
from scalability_report.diagnosis.layout.topology import RankGrid

MAX_BYTES = 2**20

#: The size that each YAML key gives. Keys are compared by their letters alone, in lower case.
_KEYS = {
    **dict.fromkeys(("tp", "tpsize", "tensormodelparallelsize", "tensorparallelsize"), "tp"),
    **dict.fromkeys(("pp", "ppsize", "pipelinemodelparallelsize", "pipelineparallelsize"), "pp"),
    **dict.fromkeys(("dp", "dpsize", "dataparallelsize"), "dp"),
    "worldsize": "world_size",
}


@dataclass(frozen=True)
class Stated:
    """The parallel sizes that the user gave. Each is None if it was not given."""

    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    world_size: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.known.items():
            if (
                isinstance(value, bool)
                or not isinstance(value, int)
                or not 0 < value <= MAX_WORLD_SIZE
            ):
                raise InputError(
                    f"{name} must be a whole number from 1 to {MAX_WORLD_SIZE:,}: {value!r}."
                )

    @property
    def known(self) -> dict[str, int]:
        """The sizes that were given, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def layout(self, logged_size: int, *, exact: bool) -> RankGrid | None:
        """Complete the given sizes to a layout. Return None if none of TP, PP and DP was given.

        `logged_size` is the job's size if `exact`, and otherwise a lower bound. Raises InputError
        if the sizes do not fit it.
        """
        said = ", ".join(f"{name} {value}" for name, value in self.known.items())
        product = (self.tp or 1) * (self.pp or 1) * (self.dp or 1)
        complete = self.tp and self.pp and self.dp
        world_size = self.world_size or (product if complete else logged_size)
        if not (self.world_size or complete or exact) and 2 * (-world_size % product) < product:
            world_size += -world_size % product  # The last ranks may have left no file.
        if world_size % product or (complete and world_size != product):
            raise InputError(
                f"The layout ({said}) does not fit {world_size} ranks: TP × PP × DP must equal the "
                "world size. Correct it, or leave it out to have it inferred."
            )
        if world_size < logged_size or (exact and world_size != logged_size):
            raise InputError(
                f"The layout ({said}) has {world_size} ranks, but the job had "
                f"{'' if exact else 'at least '}{logged_size}. Correct it, or leave it out."
            )
        if not self.known.keys() - {"world_size"}:
            return None
        rest = world_size // product
        if self.dp is None:
            return RankGrid(self.tp or 1, self.pp or 1, rest)
        if self.tp is None and self.pp is None and rest > 1:
            raise InputError(
                f"DP {self.dp} leaves {rest} ranks to TP and PP. Give one of them too."
            )
        return RankGrid(
            self.tp or (rest if self.pp else 1), self.pp or (rest if self.tp else 1), self.dp
        )


def beside(paths: Sequence[Path]) -> Stated:
    """Read the sizes from a `config.yaml` among the logs, if there is one.

    It may be another program's, so one that is unreadable or has neither TP nor PP is ignored.
    """
    for path in paths:
        # Unlike pathlib's, these raise nothing in a folder that the user may not enter.
        config = (path if os.path.isdir(path) else path.parent) / "config.yaml"  # noqa: PTH112
        if os.path.isfile(config):  # noqa: PTH113
            try:
                values = _values(config)
            except InputError:
                continue
            if {"tp", "pp"} & values.keys():
                return _stated(config, values)
    return Stated()


def read_config(path: Path) -> Stated:
    """Read the sizes from a file that the user named. Raises InputError if it has none."""
    if not (values := _values(path)):
        raise InputError(
            f"{path} states no layout. Give lines such as `TP: 2`, `PP: 4`, `world_size: 8`."
        )
    return _stated(path, values)


def _stated(path: Path, values: Mapping[str, object]) -> Stated:
    for name, value in values.items():
        if not re.fullmatch(r"\+?[0-9]{1,9}(\.0*)?", str(value).strip()) or not float(str(value)):
            raise InputError(f"In {path}, {name} is “{value}”. Give a whole number from 1.")
    return Stated(**{name: int(float(str(value))) for name, value in values.items()})


def _values(path: Path) -> dict[str, object]:
    """Return the text of each size that a YAML file gives, at any depth, by its name in Stated."""
    import yaml

    remedy = "Correct it, or use --tp and --pp."
    text = decode_text(read_limited(path, MAX_BYTES, remedy)).expandtabs(2)
    try:
        check_yaml_depth(text)
        # The nodes, since loading would hide a key that is given twice, and expand aliases.
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except (yaml.YAMLError, TooDeepError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({describe_error(error)}). {remedy}") from None
    values: dict[str, object] = {}
    pending, visited = [root], set()
    while pending:
        node = pending.pop()
        if not isinstance(node, yaml.MappingNode) or id(node) in visited:
            continue
        visited.add(id(node))
        for key, value in node.value:
            pending.append(value)
            name = (
                _KEYS.get(re.sub("[^a-z]", "", key.value.lower())) if key.id == "scalar" else None
            )
            if not name or value.id != "scalar" or value.tag.endswith(":null"):
                continue
            if values.setdefault(name, value.value) != value.value:
                raise InputError(
                    f"{path} gives {name} as {values[name]} and as {value.value}. Keep one."
                )
    return values
