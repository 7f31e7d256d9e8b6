"""How a log format is described, and what reading one job by that description yields."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from scalability_profiling.shared.job.quality import Quality
from scalability_profiling.shared.job.wall import WallTime
from scalability_report.model import Basis, Measurement
from scalability_report.sources.logs.steps import Columns, StepTable

#: A group for a number. What follows it must show that the line did not break off within it.
NUMBER = r"(-?\d{1,30}(?:\.\d{1,30})?(?:[eE][-+]?\d{1,2})?)(?=[\s|,'\"}G%])"


@dataclass(frozen=True)
class Line:
    """A kind of line that states facts, which are its pattern's named groups.

    Groups called `key` and `value` give a fact whose name is in the line.
    """

    #: A text that every such line holds. The pattern is tried only where it is.
    needle: str
    pattern: str
    #: Whether a job prints it before it trains. After steps, it then begins another job.
    opens: bool = False
    #: Whether it shows that the job trains, as a step line does.
    trains: bool = False
    #: If given, the groups of all such lines are kept in `Logged.lists` under this name.
    listed: str = ""

    @cached_property
    def expression(self) -> re.Pattern[bytes]:
        return re.compile(self.pattern.encode())


@dataclass(frozen=True)
class Field:
    """A figure in a step line. Its pattern has one group."""

    column: str
    pattern: str

    @cached_property
    def expression(self) -> re.Pattern[bytes]:
        return re.compile(self.pattern.encode())


@dataclass
class Logged:
    """What one format's lines say of one job. Its `finish` brings them into common terms."""

    #: In the end, keyed by the meanings of a table's columns, such as "world_size" and "tp".
    facts: dict[str, str] = field(default_factory=dict)
    lists: defaultdict[str, list[tuple[str, ...]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    table: StepTable = field(default_factory=StepTable)
    #: The table, once it is whole. One of "seconds", "samples_per_s" and "tokens_per_gpu_s" gives
    #: the speed. Others are "batch", "loss", "tflops", "mfu_pct", "joules" and "memory_gib".
    steps: Columns = field(default_factory=dict)
    trained: bool = False
    #: The rest is for `finish` to fill in. Words that tell this model from others.
    model: list[str] = field(default_factory=list)
    #: Settings that may change the speed.
    params: dict[str, str] = field(default_factory=dict)
    #: The steps after which the job validated or saved, and the validation loss after some.
    paused_after: set[int] = field(default_factory=set)
    val_loss: dict[int, float] = field(default_factory=dict)
    #: The job's speed, from a format that has no step lines.
    whole: tuple[Basis, Measurement] | None = None
    wall: WallTime | None = None
    quality: Quality | None = None
    #: Whether the log shows that training came to its planned end.
    completed: bool = False
    warnings: list[str] = field(default_factory=list)
    #: Why the job's speed cannot be used, where the format knows better than "it has no steps".
    fault: str | None = None

    def take(self, names: Mapping[str, str]) -> None:
        """Copy facts from the format's own names to the common ones, where those are not set."""
        for own, common in names.items():
            if self.facts.get(own, "None") != "None":
                self.facts.setdefault(common, self.facts[own])

    def number(self, name: str) -> float | None:
        """Return a fact as a number, or None if it is missing or is none."""
        text = self.facts.get(name, "").replace(",", "")
        return float(text) if re.fullmatch(f"{NUMBER} ", f"{text} ") else None

    def name_shape(self) -> None:
        """Add the model's layers and width to the words that tell it from others."""
        words = {"layers": "{:,.0f} layers", "hidden_size": "hidden size {:,.0f}"}
        self.model += [text.format(n) for name, text in words.items() if (n := self.number(name))]


@dataclass(frozen=True)
class Format:
    """The output of one training program."""

    #: As messages name it. In lower case it is the strategy of its runs.
    name: str
    #: Texts of which one shows that a file holds this format. Its first line of interest has one.
    signs: tuple[str, ...]
    lines: tuple[Line, ...]
    finish: Callable[[Logged], None]
    #: The figures of a step line. The first one finds the line.
    fields: tuple[Field, ...] = ()
    #: Completes "FLOPs are ...", if its step lines have the column "tflops".
    flops_source: str = ""
