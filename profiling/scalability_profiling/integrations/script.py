"""Record a script that runs in this process, and end it at its limits."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from scalability_profiling.integrations import hooks
from scalability_profiling.integrations.children import ChildRanks
from scalability_profiling.integrations.frameworks import imports_recorder, watch_frameworks
from scalability_profiling.integrations.limits import UpdateCounter
from scalability_profiling.integrations.main_module import hide_our_frames, prepare_main
from scalability_profiling.integrations.plain import PlainLoop
from scalability_profiling.launcher import initialised_distributed, rank_and_size
from scalability_profiling.recording import supervision
from scalability_profiling.recording.supervision import RecordOptions, Supervisor
from scalability_profiling.shared.announce import get_logger

#: After a limit, threads and processes that wait for the script's own end get this long.
GRACE_S = 30.0

_log = get_logger()


def record_script(
    options: RecordOptions, flags: list[str], command: list[str]
) -> Callable[[], None]:
    """Find the script, and return a function that runs and records it.

    `flags` spell out `options`. `command` is a script or `-m` and a module, then its arguments.
    """
    children = ChildRanks(options, flags, command, supervised)
    return functools.partial(_record, prepare_main(command), options, children)


def _record(run: Callable[[], None], options: RecordOptions, children: ChildRanks) -> None:
    children.watch()
    try:
        with supervised(options) as supervisor:
            run()
    except SystemExit:
        raise
    except BaseException as error:
        hide_our_frames(error)
        raise
    finally:
        recorded = children.close()
    if not (supervisor.recorded or recorded) and rank_and_size()[0] == 0:
        _log.warning(
            "scalability: nothing was recorded, because the script ran no step of a torch "
            "optimizer in this process. If it starts its own ranks, start them with a launcher "
            "instead: torchrun --nproc-per-node=N -m scalability_profiling.record -- train.py. "
            "If it trains without torch.optim, add a Recorder to it."
        )


@contextlib.contextmanager
def supervised(options: RecordOptions) -> Iterator[Supervisor]:
    """Record whatever trains within the block. A limit ends the block, and is no error."""
    before = supervision.current
    supervision.current = supervisor = Supervisor(options, attaches=True)
    loop = PlainLoop(expects_recorder=imports_recorder)

    def withdraw() -> None:
        hooks.listen(UpdateCounter())
        loop.withdraw()

    supervisor.on_claim = withdraw
    hooks.watch_training()
    watch_frameworks()
    hooks.listen(loop)
    try:
        yield supervisor
    except BaseException as error:
        supervisor.end_recordings(error)
        if supervisor.stops and not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
        elif not supervisor.stops and not (isinstance(error, SystemExit) and not error.code):
            raise
    else:
        supervisor.end_recordings(None)
    finally:
        hooks.listen(None)
        supervision.current = before
    if supervisor.stops:
        _leave_job()


def _leave_job() -> None:
    """Clean up as the rest of the script would have, after a limit has ended it."""
    helpers: list[Any] = [*threading.enumerate(), *multiprocessing.active_children()]
    if any(not helper.daemon and helper is not threading.current_thread() for helper in helpers):
        timer = threading.Timer(GRACE_S, _stop_waiting)
        timer.daemon = True
        timer.start()
    if rank_and_size()[0] == 0:
        _log.warning("scalability: the job was ended at its limit.")
    if dist := initialised_distributed():
        with contextlib.suppress(Exception):
            dist.destroy_process_group()


def _stop_waiting() -> None:
    for child in multiprocessing.active_children():
        child.terminate()
    supervision.exit_at_once()
