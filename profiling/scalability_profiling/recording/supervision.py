"""What `scalability record` asks of whatever records in its process: names, and limits."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from scalability_profiling.recording.settings import Settings, check_settings
from scalability_profiling.shared.announce import get_logger

#: A script that catches the stop this often is ended without unwinding.
MAX_STOPS = 5
#: The arguments of a `Recorder` that come from the command's options if they are left out.
_DEFAULT_TO_OPTIONS = (
    *("strategy", "run_name", "tracking_uri", "hang_timeout_s", "layout"),
    *("samples_per_epoch", "samples_per_step", "tokens_per_step", "flops_per_step"),
)

_log = get_logger()


class LimitReached(SystemExit):
    """Ends the script with status 0. `except Exception` does not catch it."""


@dataclass(frozen=True)
class RecordOptions:
    """The options of `scalability record`."""

    experiment: str | None = None
    strategy: str | None = None
    run_name: str | None = None
    tracking_uri: str | None = None
    max_epochs: int | None = None
    max_steps: int | None = None
    samples_per_epoch: int | None = None
    params: dict[str, str] = field(default_factory=dict)
    profile: bool | int = True
    hang_timeout_s: float | None = None
    #: As for `Recorder`: True, False or "timed".
    collectives: bool | str = True
    samples_per_step: int | None = None
    tokens_per_step: int | None = None
    flops_per_step: float | None = None
    layout: str | None = None
    #: End the job once its step time is known within so many per cent.
    stable_within_pct: float | None = None


@dataclass
class Supervisor:
    """The options of `scalability record`, and how far the script has got towards its limits."""

    options: RecordOptions = field(default_factory=RecordOptions)
    #: Each ends a recording that is running, given the error at hand.
    endings: list[Callable[[BaseException | None], None]] = field(default_factory=list)
    #: Tells the automatic recording that the script records itself.
    on_claim: Callable[[], None] | None = None
    #: Whether a framework's trainer is given a callback.
    attaches: bool = False
    recorded: bool = False
    has_optimizer: bool = False
    #: The epochs and optimizer updates so far under a script's own `Recorder`. Updates count
    #: against the limit on steps where it times no steps.
    epochs: int = 0
    updates: int = 0
    stops: int = 0
    #: What the script's objects state of its layout, once they have been looked at.
    seen_layout: dict[str, int] = field(default_factory=dict)
    #: `_autograd_nodes` when the latest recording was set up.
    nodes_at_start: int = 0

    def claim(self) -> None:
        """Tell the automatic recording, once, that the script records itself."""
        on_claim, self.on_claim = self.on_claim, None
        if on_claim:
            on_claim()

    def out_of_steps(self, steps: int) -> bool:
        return self.options.max_steps is not None and steps >= self.options.max_steps

    def out_of_epochs(self, epochs: float) -> bool:
        return self.options.max_epochs is not None and epochs >= self.options.max_epochs

    def end_recordings(self, error: BaseException | None) -> None:
        while self.endings:
            self.endings.pop()(error)

    def stop(self) -> NoReturn:
        """End the recordings and the script, because a limit has been reached.

        Ranks count alike, so all come here at the same point without communicating.
        """
        self.stops += 1
        self.end_recordings(None)  # First, so that no handler in the script changes the status.
        if self.stops > MAX_STOPS:
            exit_at_once()
        raise LimitReached(0)


#: Outside `scalability record` it has no options, and so asks nothing.
current = Supervisor()


def exit_at_once() -> NoReturn:
    """Flush the output and exit with status 0, without unwinding or running exit handlers."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)


def settings_for(experiment: str | None = None, **given: Any) -> Settings:
    """Check a `Recorder`'s arguments. Those that it leaves out come from the command."""
    options, current.nodes_at_start = current.options, _autograd_nodes()
    for name, own in (("experiment", experiment), ("strategy", given.get("strategy"))):
        if own is not None and getattr(options, name) not in (None, own):
            _log.warning(
                "scalability: the script names its %s %r, so --%s is not used.", name, own, name
            )
    if experiment is None:
        experiment = options.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or _script()
    for name in _DEFAULT_TO_OPTIONS:
        if given.get(name) is None:
            given[name] = getattr(options, name)
    if not options.profile:
        given.update(profile=False, keep_traces=False)
    elif given.get("profile", True) is True:
        given["profile"] = options.profile
    given["collectives"] = _choose_collectives(given.get("collectives", True), options.collectives)
    defaults: dict[str, Any] = {
        "params": None,
        "profile": True,
        "keep_traces": False,
        "gpus": None,
    }
    settings = check_settings(experiment=experiment, **{**defaults, **given})
    if options.params:
        given["params"] = {**options.params, **settings.params}
        settings = check_settings(experiment=experiment, **{**defaults, **given})
    return settings


def has_used_torch() -> bool:
    """Return whether the latest recording's script is known to train with torch."""
    return current.attaches or _autograd_nodes() != current.nodes_at_start


def _autograd_nodes() -> int:
    """Return how many autograd nodes this thread has made. That grows only if torch trains."""
    count = getattr(sys.modules.get("torch.autograd"), "_get_sequence_nr", None)
    return int(count()) if count else 0


def _choose_collectives(own: bool | str, asked: bool | str) -> bool | str:
    """Return the script's `own` choice, or what the command `asked` if that is the default."""
    if own is True:
        return asked
    if asked not in (True, own):
        _log.warning(
            "scalability: the script passes collectives=%r, so --collectives is not used.", own
        )
    return own


def _script() -> str:
    """Return the script's name, which is the default experiment."""
    path = Path(sys.argv[0] if sys.argv else "")
    name = path.parent.name if path.stem == "__main__" else path.stem
    return name if name.strip() and not name.startswith("-") else "training"
