"""Make a script the `__main__` of this process, as `python` would."""

from __future__ import annotations

import builtins
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scalability_profiling.errors import InputError

#: The replaced `__main__` modules, kept alive because their code is still running.
_kept: list[types.ModuleType] = []


def prepare_main(command: list[str]) -> Callable[[], None]:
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


def hide_our_frames(error: BaseException) -> None:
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
