"""What is said about a job that has stopped."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal["never_arrived", "mismatch", "no_data", "stalled", "deadlock"]


@dataclass(frozen=True)
class HangCause:
    """One cause of a hang.

    Its ranks are culprits or, where the evidence does not single them out, suspects.
    """

    ranks: tuple[int, ...]
    kind: Kind
    message: str


@dataclass(frozen=True)
class Wait:
    """A call in which some ranks wait, and the ranks that they wait for."""

    ranks: tuple[int, ...]
    #: Empty if all members are in the call, or if the source does not say who is missing.
    waiting_for: tuple[int, ...]
    communicator: str
    operation: str
    sequence: int | None


@dataclass(frozen=True)
class Hang:
    """The verdict on a job that has stopped: who caused it, and who waits for whom."""

    #: Empty when there is not enough evidence.
    culprits: tuple[int, ...]
    #: Candidates that the evidence cannot separate. No culprit is among them.
    suspects: tuple[int, ...]
    causes: tuple[HangCause, ...]
    #: Those nearest to the cause come first.
    waits: tuple[Wait, ...]
    headline: str


@dataclass(frozen=True)
class LastOperation:
    """A rank's last call on one communicator. None stands for what the source does not say."""

    rank: int
    communicator: str
    operation: str | None
    sequence: int | None
    size: int | None
    time_ns: int | None
    completed: bool | None
