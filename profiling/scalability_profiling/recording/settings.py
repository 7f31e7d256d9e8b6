"""A recorder's arguments, checked before any training time is spent."""

from __future__ import annotations

import numbers
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from scalability_profiling.copies import is_starting_process
from scalability_profiling.errors import InputError
from scalability_profiling.launcher import detect_placement, initialised_distributed
from scalability_profiling.shared.error_text import redact, text_of
from scalability_profiling.shared.layout import complete_layout, parse_layout
from scalability_profiling.shared.masking import known_secrets, mask_param, remember_secrets
from scalability_profiling.shared.store.uri import resolve_tracking_uri

MAX_NAME_LENGTH = 250
MAX_PARAMS = 1000
MAX_PARAM_LENGTH = 6000
MAX_HANG_TIMEOUT_S = 1_000_000
#: More than any whole training has taken.
_MAX_FLOPS = 1e30
#: The words that `--collectives` takes, and the `collectives` of `Recorder` that each stands for.
COLLECTIVES_MODES: dict[str, bool | str] = {"on": True, "off": False, "timed": "timed"}
#: How precisely `--until-stable` wants the step time, in per cent, where the user does not say.
DEFAULT_WITHIN_PCT = 1.0


@dataclass(frozen=True)
class Settings:
    """The checked arguments of a `Recorder`, which documents them."""

    experiment: str
    strategy: str | None
    tracking_uri: str
    run_name: str | None
    params: dict[str, str]
    samples_per_epoch: int | None
    samples_per_step: int | None
    profile: bool | int
    keep_traces: bool
    collectives: bool | str
    gpus: list[int | str] | None
    hang_timeout_s: float | None
    #: False if `tracking_uri` is a relative path, and the working directory is gone.
    store_is_found: bool = True
    tokens_per_step: int | None = None
    flops_per_step: float | None = None
    layout: dict[str, int] | None = None

    def __deepcopy__(self, memo: object) -> Settings:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Mask the URI's credentials, unless the pickle starts a process: others may be saved."""
        uri = self.tracking_uri if is_starting_process() else redact(self.tracking_uri)
        return {**vars(self), "tracking_uri": uri}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the credentials from MLFLOW_TRACKING_URI, if that names the same store."""
        from_env = os.environ.get("MLFLOW_TRACKING_URI", "")
        if redact(from_env) == state["tracking_uri"]:
            state = {**state, "tracking_uri": from_env}
        vars(self).update(state)


def check_settings(
    *,
    experiment: str,
    strategy: str | None,
    tracking_uri: str | os.PathLike[str] | None,
    run_name: str | None,
    params: Mapping[str, object] | None,
    samples_per_epoch: int | None,
    samples_per_step: int | None,
    profile: bool | int,
    keep_traces: bool,
    collectives: bool | str,
    gpus: Iterable[int | str] | int | str | None,
    hang_timeout_s: float | None,
    tokens_per_step: int | None,
    flops_per_step: float | None,
    layout: str | Mapping[str, object] | None,
) -> Settings:
    """Return a `Recorder`'s arguments as `Settings`. Raises InputError for a bad one."""
    if not isinstance(profile, bool):
        profile = check_count("profile", profile, least=0) or False
    if collectives not in (True, False, "timed"):
        raise InputError(f"collectives must be True, False or 'timed', not {collectives!r:.60}.")
    if keep_traces and not profile:
        raise InputError("keep_traces needs the profiler. Leave profile at True.")
    if samples_per_epoch is not None:
        samples_per_epoch = check_count("samples_per_epoch", samples_per_epoch, least=1)
    if samples_per_step is not None:
        samples_per_step = check_count("samples_per_step", samples_per_step, least=1)
    if tokens_per_step is not None:
        tokens_per_step = check_count("tokens_per_step", tokens_per_step, least=1)
    uri, store_is_found = _find_store(tracking_uri)
    return Settings(
        experiment=check_name("The experiment", experiment),
        strategy=None if strategy is None else check_name("strategy", strategy),
        tracking_uri=uri,
        store_is_found=store_is_found,
        run_name=None if run_name is None else check_name("run_name", run_name),
        params=_check_params({} if params is None else params),
        samples_per_epoch=samples_per_epoch,
        samples_per_step=samples_per_step,
        profile=profile,
        keep_traces=bool(keep_traces),
        collectives=collectives,
        gpus=None if gpus is None else _check_gpus(gpus),
        hang_timeout_s=None if hang_timeout_s is None else _check_timeout(hang_timeout_s),
        tokens_per_step=tokens_per_step,
        flops_per_step=None if flops_per_step is None else _check_flops(flops_per_step),
        layout=None if layout is None else parse_layout(layout),
    )


def check_layout_fits(settings: Settings) -> None:
    """Raise InputError if the job's size is known, and the layout does not multiply to it."""
    if not settings.layout:
        return
    try:
        placement = detect_placement()
    except InputError:  # The recording warns of the launcher's variables.
        return
    # A process that is alone on its node may yet start ranks of its own.
    may_spawn = placement.launcher != "torchrun" and placement.local_size == 1
    if placement.world_size and (initialised_distributed() or not may_spawn):
        complete_layout(settings.layout, placement.world_size)


def check_name(what: str, name: object) -> str:
    """Return the name in a form that can be stored. Raises InputError, which calls it `what`."""
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME_LENGTH:
        raise InputError(
            f"{what} must be a text of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.60}."
        )
    return _storable(name)


def check_count(what: str, value: Any, *, least: int) -> int:
    """Return the value as an int of at least `least`. Raises InputError, which calls it `what`."""
    try:
        whole = isinstance(value, float) and value.is_integer()
        count = int(value) if whole else operator.index(value)
    except TypeError:
        count = least - 1
    if count < least:
        raise InputError(f"{what} must be a whole number from {least} up, not {value!r:.60}.")
    return count


def _check_flops(value: object) -> float:
    number: Any = value if isinstance(value, numbers.Real) and not isinstance(value, bool) else 0
    if not 1 <= number < _MAX_FLOPS:
        raise InputError(f"flops_per_step must be a number such as 3.2e15, not {value!r:.60}.")
    return float(number)


def _check_timeout(value: object) -> float:
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    seconds: Any = value if number else 0
    if not 0 < seconds <= MAX_HANG_TIMEOUT_S:
        raise InputError(
            f"hang_timeout_s must be a number of seconds above 0 and up to {MAX_HANG_TIMEOUT_S:,}, "
            f"or None for no watchdog, not {value!r:.60}."
        )
    return float(seconds)


def _check_params(params: Mapping[str, object]) -> dict[str, str]:
    if not isinstance(params, Mapping) or len(params) > MAX_PARAMS:
        raise InputError(
            f"params must be a dict of at most {MAX_PARAMS} entries, such as vars(arguments)."
        )
    texts = {text_of(key): text_of(value) for key, value in params.items()}
    remember_secrets(texts)
    known = known_secrets()
    # Masked before they are cut, since half a secret is no longer recognised.
    return {
        _storable(key): _storable(mask_param(key, value, known)[:MAX_PARAM_LENGTH])
        for key, value in texts.items()
    }


def _find_store(given: str | os.PathLike[str] | None) -> tuple[str, bool]:
    """Return the store's URI and True, or its relative path and False if that leads nowhere."""
    try:
        return resolve_tracking_uri(given), True
    except OSError:  # The working directory has been removed.
        return os.fspath(given or os.environ.get("MLFLOW_TRACKING_URI") or "mlflow.db"), False


def _check_gpus(gpus: Iterable[int | str] | int | str) -> list[int | str]:
    if isinstance(gpus, str):
        gpus = [name for name in gpus.split(",") if name.strip()]
    return [
        gpu.strip() if isinstance(gpu, str) else check_count("Each index in gpus", gpu, least=0)
        for gpu in (gpus if isinstance(gpus, Iterable) else [gpus])
    ]


def _storable(text: str) -> str:
    """Replace the characters that no database accepts with "?".

    They come from undecodable bytes in arguments and paths.
    """
    return text.encode(errors="replace").decode().replace("\0", "?")
