"""Run a script in this process as `python` would, and record it."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import multiprocessing
import os
import runpy
import sys
import threading
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import scalability_profiling
from scalability_profiling.errors import InputError
from scalability_profiling.integrations import hooks
from scalability_profiling.integrations.children import ChildRanks
from scalability_profiling.integrations.imports import when_imported
from scalability_profiling.integrations.limits import UpdateCounter
from scalability_profiling.integrations.plain import PlainLoop
from scalability_profiling.launcher import initialised_distributed, rank_and_size
from scalability_profiling.recording import supervision
from scalability_profiling.recording.supervision import RecordOptions, Supervisor
from scalability_profiling.shared.announce import get_logger
from scalability_profiling.shared.error_text import describe_error

#: After a limit, threads and processes that wait for the script's own end get this long.
GRACE_S = 30.0

#: For each module that defines a `Trainer`: our integration, and the method that trains.
_TRAINERS = {
    "lightning.pytorch.trainer.trainer": ("lightning", "fit"),
    "pytorch_lightning.trainer.trainer": ("lightning", "fit"),
    "transformers.trainer": ("transformers", "train"),
}
#: DeepSpeed's optimizers step a torch optimizer once for each group of parameters, or not at all
#: after an overflow. Their own `step` is the update.
_OUTER_OPTIMIZERS = {
    "deepspeed.runtime.zero.stage_1_and_2": "DeepSpeedZeroOptimizer",
    "deepspeed.runtime.zero.stage3": "DeepSpeedZeroOptimizer_Stage3",
    "deepspeed.runtime.fp16.fused_optimizer": "FP16_Optimizer",
    "deepspeed.runtime.fp16.unfused_optimizer": "FP16_UnfusedOptimizer",
}

_log = get_logger()


def record_script(
    options: RecordOptions, flags: list[str], command: list[str]
) -> Callable[[], None]:
    """Find the script, and return a function that runs and records it.

    `flags` spell out `options`. `command` is a script or `-m` and a module, then its arguments.
    """
    children = ChildRanks(options, flags, command, supervised)
    return functools.partial(_record, _prepare(command), options, children)


def _record(run: Callable[[], None], options: RecordOptions, children: ChildRanks) -> None:
    children.watch()
    try:
        with supervised(options) as supervisor:
            run()
    except SystemExit:
        raise
    except BaseException as error:
        _hide_our_frames(error)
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
    loop = PlainLoop(expects_recorder=_imports_recorder)

    def withdraw() -> None:
        hooks.listen(UpdateCounter())
        loop.withdraw()

    supervisor.on_claim = withdraw
    hooks.watch_training()
    _watch_trainers()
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


def _imports_recorder() -> bool:
    """Return whether the script has imported `Recorder` or one of our callbacks."""
    return f"{scalability_profiling.__name__}.recorder" in sys.modules or any(
        f"{__package__}.{name}" in sys.modules for name, _ in _TRAINERS.values()
    )


@functools.cache
def _watch_trainers() -> None:
    for module, (integration, method) in _TRAINERS.items():
        when_imported(module, functools.partial(_attach_before, integration, method))
    for module, name in _OUTER_OPTIMIZERS.items():
        when_imported(module, functools.partial(_watch_optimizer, name))


def _watch_optimizer(name: str, module: Any) -> None:
    if hasattr(module, name):
        hooks._patch_step(getattr(module, name), position=0)


def _attach_before(integration: str, method: str, module: Any) -> None:
    """Patch the `Trainer` of a module to attach our callback before `method` runs."""
    original = getattr(module.Trainer, method)

    @functools.wraps(original)
    def attached(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        supervisor = supervision.current
        if supervisor.stops:
            supervisor.stop()
        if supervisor.attaches:
            try:
                importlib.import_module(f"{__package__}.{integration}").attach(trainer)
            except Exception as error:
                _log.warning(
                    "scalability: no callback could be attached: %s", describe_error(error)
                )
        return original(trainer, *arguments, **keywords)

    setattr(module.Trainer, method, attached)


def _prepare(command: list[str]) -> Callable[[], None]:
    """Set up `sys` as Python would for this command, and return a function that runs it.

    The new `__main__` stays, since workers and exit handlers look into it.
    """
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})

    try:
        here = [str(Path.cwd())]
    except OSError:  # It is gone, so `python -m` did not put it first on the path.
        here = []

    def enter(folders: list[str], argv: list[str]) -> None:
        if not getattr(sys.flags, "safe_path", False):
            sys.path[: len(here)] = folders
        sys.argv[:] = argv
        _kept.append(sys.modules["__main__"])
        sys.modules["__main__"] = main

    # What `python -m` itself calls. The public functions restore `__main__` when they return.
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    if command[0] == "-m":
        enter(here, ["-m", *command[2:]])
        if importlib.util.find_spec(command[1].partition(".")[0] or "?") is None:
            raise InputError(f"There is no module named {command[1]!r}. Check the name after -m.")
        return functools.partial(run_module, command[1])
    path = Path(*here, command[0])
    if not (path.is_absolute() and path.exists()):
        raise InputError(
            f"There is no script {command[0]!r}. After --, give a Python file or -m and a module. "
            "A launcher goes first: torchrun -m scalability_profiling.record -- train.py"
        )
    if path.is_dir() or path.suffix in (".zip", ".pyz"):
        enter([str(path)], command)
        return functools.partial(run_module, "__main__", False)
    source = path.read_bytes()
    enter([str(path.resolve().parent)], command)
    loader = importlib.machinery.SourceFileLoader("__main__", os.fspath(path))
    vars(main).update(__file__=os.fspath(path), __cached__=None, __loader__=loader)
    return lambda: exec(compile(source, path, "exec", dont_inherit=True), vars(main))


#: The replaced `__main__` modules, kept alive because their code is still running.
_kept: list[types.ModuleType] = []


def _hide_our_frames(error: BaseException) -> None:
    """Have Python print the traceback from the script's first frame on."""
    show = sys.excepthook

    def show_script(kind: type[BaseException], shown: BaseException, traceback: Any) -> None:
        entry = traceback if shown is error else None
        while entry is not None:
            if entry.tb_frame.f_globals is vars(sys.modules["__main__"]):
                traceback = entry
                break
            entry = entry.tb_next
        show(kind, shown.with_traceback(traceback), traceback)

    sys.excepthook = show_script
