"""Put a command's files into a folder: all of them, or none."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.shared.error_text import describe_error
from scalability_report.render import ownership

FIGURE_FORMATS = ("png", "svg", "pdf")


def check_formats(formats: str | Iterable[str]) -> list[str]:
    """Return the distinct figure formats in a list or a comma-separated string.

    Raise InputError for a format that is not in `FIGURE_FORMATS`.
    """
    names = formats.split(",") if isinstance(formats, str) else formats
    chosen = list(dict.fromkeys(filter(None, (n.strip().lstrip(".").lower() for n in names))))
    if unknown := [name for name in chosen if name not in FIGURE_FORMATS]:
        raise InputError(
            f"“{unknown[0]}” is not a format for figures. Choose from png, svg and pdf."
        )
    return chosen


def check_suffix(suffix: str) -> str:
    """Return the suffix, with its dot, of any format that Matplotlib writes. Raises InputError."""
    name = suffix.removeprefix(".")
    if name.lower() not in FIGURE_FORMATS:
        from matplotlib.backend_bases import FigureCanvasBase  # Late: it takes half a second.

        known = FigureCanvasBase.get_supported_filetypes().keys() - {"pgf", "raw", "rgba"}
        if name.lower() not in known:
            offer = ", ".join(f".{other}" for other in sorted(known))
            raise InputError(f"“{suffix}” is not a suffix for figures. Choose from {offer}.")
    return f".{name}"


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder inside `folder`, and remove it afterwards.

    It is on the same file system, so that each file moves into place in one step. A `folder` that
    was made for it, and is still empty, goes too.
    """
    is_new = not os.path.lexists(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".report-", dir=folder)
    except OSError as error:
        raise InputError(
            f"The report cannot go into {folder} ({error.strerror}). Name another folder."
        ) from None
    try:
        with scratch:
            yield Path(scratch.name)
    except OSError as error:
        raise ScalabilityError(
            f"The report could not be written to {folder} ({describe_error(error)}). Any earlier "
            "report there is unchanged."
        ) from None
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()  # Only an empty one goes.


def swap_in(
    stage: Path, folder: Path, names: list[str], outdated: list[str], inputs: Sequence[Path] = ()
) -> None:
    """Move `names` from `stage` into `folder` and remove `outdated` there: all of it, or nothing.

    Only files of ours that are not among `inputs` go. Any other file stays if it is outdated, and
    raises InputError if it is in the way.
    """
    ownership.check_replaceable(folder, names, inputs)
    outdated = [
        name
        for name in outdated
        if ownership.is_ours(folder / name) and not ownership.is_input(folder / name, inputs)
    ]
    previous = stage / "previous"
    previous.mkdir()
    moves = [(folder / n, previous / n) for n in {*names, *outdated} if (folder / n).is_file()]
    moves += [(stage / name, folder / name) for name in names]
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves):
            if target.exists() and not source.exists():
                target.replace(source)
        raise
