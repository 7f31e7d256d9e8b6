"""Act on a module when the script imports it.

If we imported it ourselves, it would load before the script had set it up.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from scalability_profiling.shared.announce import get_logger

_log = get_logger()

Action = Callable[[Any], None]


class _Finder:
    """An import hook that wraps the loaders of the modules that are waited for."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Action]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Runs a module with its own loader, and then the actions that wait for it."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for action in _finder.waiting.pop(self._spec.name, []):
            _act(action, module)


_finder = _Finder()


def when_imported(name: str, action: Action) -> None:
    """Call `action` with the module once it is imported, or now if it already is."""
    if name in sys.modules:
        _act(action, sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.waiting.setdefault(name, []).append(action)


def _act(action: Action, module: ModuleType) -> None:
    try:
        action(module)
    except Exception as error:
        _log.warning("scalability: %s cannot be watched: %r", module.__name__, error)
