"""Follow each rank's tracebacks and other errors, although ranks' lines are mixed together."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Final

from scalability_report.endings import spellings
from scalability_report.endings.clues import ECHOES, Clue, ErrorReport, Speaker, Transcript

#: A line that this module reads holds one of these, unless it ends a traceback.
SIGNS: Final = (
    *("Traceback", 'File "', "Error", "xception", "KeyboardInterrupt", "StopIteration"),
    *("NCCL WARN", "what():", "terminate called", "atchdog", "monitoredBarrier", "Logging error"),
    *("Memory access fault", "NVRM: Xid", " error:", " out of memory", "Cuda failure"),
    *("ECC error", "command not found", "can't open file", "No module named"),
)
#: A line that begins like this is a message of its own, and not the rest of a wrapped one.
_NEW_MESSAGE: Final = re.compile(
    r"$|\[?[EWIF]\d{0,4} |\[\d{4}-|Traceback|File \"|srun:|slurmstepd|WARNING|INFO|ERROR|frame #"
    r"|During handling|The above exception|terminate called|[-=]{10}|.*NCCL (INFO|WARN)"
    r"|Exception (raised|ignored|in thread)"
)
#: Only these exceptions carry another library's long message, which may be wrapped.
_CARRIER: Final = re.compile(r"RuntimeError|Dist\w*Error|AcceleratorError|OutOfMemoryError")
_SIZE_ASKED_FOR: Final = spellings.unwrapped(r"Tried to allocate \d")
#: An exception within a line, behind a progress bar or a logger's own prefix.
_WITHIN: Final = re.compile(r"(?<![\w.])(?:[a-z_]\w*\.)*[A-Z]\w*Error: ")


@dataclass
class _Traceback:
    """A traceback that has begun, and whose exception is still to come."""

    is_harmless: bool = False
    is_chained: bool = False
    has_frames: bool = False
    is_from_top: bool = False
    code_line: str | None = None


class TracebackReader:
    """Adds errors to a transcript. `clue` gives a line its place there."""

    def __init__(self, found: Transcript, clue: Callable[[Speaker, str], Clue]) -> None:
        self._found = found
        self._clue = clue
        self._open: dict[Speaker, _Traceback] = {}
        self._latest: dict[Speaker, ErrorReport] = {}

    def read(self, speaker: Speaker, text: str, following: Iterable[str]) -> None:
        """Read a line. `following` yields the next lines that the same process may have written."""
        if spellings.HARMLESS.match(text) or spellings.WARNED.match(text):
            self._open[speaker] = _Traceback(is_harmless=True)
        elif spellings.CHAINED.search(text):
            self._open[speaker] = _Traceback(is_chained=True)
        elif spellings.TRACEBACK in text:
            if speaker not in self._open or self._open[speaker].has_frames:
                self._open[speaker] = _Traceback()
        elif frame := spellings.FRAME.search(text):
            self._read_frame(speaker, frame, following)
        elif name := spellings.EXCEPTION.match(text):
            self._read_exception(speaker, name["name"], text, following)
        elif spellings.NOT_STARTED.search(text):
            self._found.errors.append(ErrorReport(**vars(self._clue(speaker, text)), is_fatal=True))
        elif spellings.NATIVE_ERROR.search(text):
            self._read_native(speaker, text, following)
        elif speaker in self._open and (within := _WITHIN.search(text)):
            self._read_exception(speaker, within[0], text[within.start() :], following)

    def _read_frame(self, speaker: Speaker, frame: re.Match[str], following: Iterable[str]) -> None:
        traceback = self._open.setdefault(speaker, _Traceback())
        if not traceback.has_frames:
            traceback.is_from_top = frame["function"] in spellings.OUTERMOST
            traceback.is_harmless |= frame["function"] == spellings.FINALIZER
        traceback.has_frames = True
        if not spellings.LIBRARY.search(frame["file"]):
            function = f" in {frame['function']}" if frame["function"] else ""
            traceback.code_line = f"{frame['file']}:{frame['line']}{function}"
        # An exception with an unusual name has no sign to be found by. It follows the last frame.
        for index, text in enumerate(following):
            if _NEW_MESSAGE.match(text) or spellings.EXCEPTION.match(text):
                return
            if index and (name := spellings.ANY_EXCEPTION.match(text)):
                self._read_exception(speaker, name["name"], text, ())
                return
            if index and text.strip("^~ "):
                return

    def _read_exception(
        self, speaker: Speaker, name: str, text: str, following: Iterable[str]
    ) -> None:
        traceback = self._open.pop(speaker, None)
        if spellings.OF_LAUNCHERS.search(text) or (traceback and traceback.is_harmless):
            return
        rest, is_caught = _rest_of_message(following)
        if is_caught:
            return
        if _CARRIER.search(name) or text.endswith(":"):
            whole = " ".join([text, *rest])
            kind = spellings.meaning(whole)
            # The rest is only quoted if it says more, since it is often standard advice.
            says_more = kind != spellings.meaning(text) or kind in ("mismatch", "closed")
            says_more |= _finer_meaning(whole) != _finer_meaning(text)
            text = whole if says_more or text.endswith(":") else text
        else:
            kind = spellings.meaning(text)
        error = ErrorReport(
            **vars(self._clue(speaker, text)),
            kind=kind or "exception",
            has_traceback=traceback is not None,
            is_fatal=traceback is not None and traceback.is_from_top,
            code_line=traceback.code_line if traceback else None,
        )
        earlier = self._latest.get(speaker)
        # A handler's own error hides neither a peer's fault nor a cause that came before it.
        is_handlers = traceback is not None and traceback.is_chained
        if is_handlers and earlier and (earlier.kind != "exception" or kind in ECHOES):
            error = replace(earlier, order=error.order)
        self._latest[speaker] = error
        self._found.errors.append(error)

    def _read_native(self, speaker: Speaker, text: str, following: Iterable[str]) -> None:
        kind = spellings.meaning(text)
        if kind in (None, "closed") and "NCCL WARN" not in text:
            text = " ".join([text, *_rest_of_message(following)[0]])
            kind = spellings.meaning(text)
        if kind is None and ("what():" in text or "terminated with exception" in text):
            kind = "exception"
        if kind:
            self._found.errors.append(ErrorReport(**vars(self._clue(speaker, text)), kind=kind))


def _finer_meaning(text: str) -> tuple[object, ...]:
    """Return all that decides the remedy for an error, beyond its kind."""
    words = spellings.squeezed(text)
    signs = (spellings.HARDWARE, spellings.RENDEZVOUS, _SIZE_ASKED_FOR)
    return spellings.setup_fault(text), *(bool(sign.search(words)) for sign in signs)


def _rest_of_message(following: Iterable[str]) -> tuple[list[str], bool]:
    """Return the lines that continue a message, and whether the script says that it goes on."""
    rest: list[str] = []
    for text in following:
        if not rest and spellings.RECOVERY.match(text):
            return rest, True
        if _NEW_MESSAGE.match(text) or spellings.EXCEPTION.match(text):
            break
        rest.append(text)
    return rest, False
