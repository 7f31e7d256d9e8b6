"""End a `Recorder`'s session, and decide whether the script's error is that session's.

A sweep may make a recorder for each trial and close none. All then end with the script, but the
error that ends the script belongs only to the trial that was running.
"""

from __future__ import annotations

import atexit
import sys
import traceback
import weakref

from scalability_profiling.recording import supervision
from scalability_profiling.recording.session import Session

#: The trials that the script has not moved on from.
_current: list[Trial] = []


def move_on() -> None:
    """Note that the script turns to a recorder. Trials that it is not in the middle of are over."""
    _current[:] = [trial for trial in _current if not trial.session.stopwatch.is_idle]


class Trial:
    """One session of a recorder. It ends with the script at the latest."""

    def __init__(self, session: Session, recorder: object) -> None:
        self.session = session
        #: The line that each function of the script was at when the trial began.
        self._began_at = {frame.f_code: line for frame, line in traceback.walk_stack(None)}
        self.ended = False
        self._recorder = weakref.ref(recorder)
        self._endings = supervision.current.endings
        self._endings.append(self.end_during)
        atexit.register(self._end_at_exit)

    def take_turn(self) -> None:
        """Note that the script is using this trial's recorder."""
        if _current != [self] and not self.ended:
            move_on()
            if self not in _current:
                _current.append(self)

    def end_during(self, error: BaseException | None) -> None:
        """End while the script handles `error`, which counts unless the trial was over before."""
        # A traceback keeps its frames' variables, so a dropped recorder was in none of them.
        dropped = self._recorder() is None and self.session.stopwatch.loop_ran_out
        was_over = self not in _current or (dropped and not isinstance(error, SystemExit))
        self.end(None if was_over or self._comes_from_a_later_round(error) else error)

    def _comes_from_a_later_round(self, error: BaseException | None) -> bool:
        """Return whether the error was raised above the line that began the trial.

        Only a loop that has come round since then can have got there, as in building the next
        model.

        Only a loop that has come round since then can have got there.
        """
        for frame, line in traceback.walk_tb(error.__traceback__ if error else None):
            began_line = self._began_at.get(frame.f_code, line)
            if line != began_line:
                return line < began_line
        return False

    def end(self, error: BaseException | None) -> None:
        """End the session with the status that `error` implies. Later calls do nothing."""
        if self.ended:
            return
        self.ended = True
        atexit.unregister(self._end_at_exit)
        if self.end_during in self._endings:
            self._endings.remove(self.end_during)
        if self in _current:
            _current.remove(self)
        self.session.end(error)

    def _end_at_exit(self) -> None:
        # Python leaves an uncaught exception here. At a prompt it may be an old, harmless one.
        self.end_during(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
