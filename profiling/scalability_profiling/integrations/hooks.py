"""Report what torch does to a listener: fetches, backward passes, updates, modes and saves."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from scalability_profiling.integrations.checkpoints import watch_writers
from scalability_profiling.integrations.imports import when_imported
from scalability_profiling.recording import supervision
from scalability_profiling.recording.session import record_early_failure
from scalability_profiling.shared.announce import get_logger
from scalability_profiling.shared.error_text import describe_error

#: In place of a batch: the fetch only started the loader, found it used up, or raised.
STARTED, EXHAUSTED, FAILED = object(), object(), object()

_log = get_logger()


@dataclass(eq=False)
class LoaderPass:
    """One pass over a loader, which is the life of one iterator."""

    loader: Any
    batches: int = 0
    exhausted: bool = False
    dropped: bool = False

    @property
    def alive(self) -> bool:
        return not (self.exhausted or self.dropped)


class Listener:
    """Receives torch's events in the training thread, but none from nested calls."""

    def begin_fetch(self, source: LoaderPass) -> None: ...
    def end_fetch(self, source: LoaderPass, batch: Any) -> None: ...
    def dropped(self, source: LoaderPass) -> None: ...
    def made_optimizer(self) -> None: ...
    def backward(self) -> None: ...
    def before_update(self) -> None: ...
    def updated(self, optimizer: int) -> None: ...
    def set_mode(self, module: Any, training: bool) -> None: ...
    def begin_save(self) -> None: ...
    def end_save(self) -> None: ...
    def fail(self, error: Exception) -> None: ...


class _State:
    """The listener, its thread, and which of the patched calls are under way."""

    listener: Listener | None = None
    thread = 0
    busy = fetching = updating = switching = saving = in_backward = False
    #: The optimizer id to report once the running backward pass is over.
    deferred: int | None = None


def listen(listener: Listener | None) -> Listener | None:
    """Send events from this thread to `listener`, and return the listener that it replaces."""
    previous, _State.listener = _State.listener, listener
    _State.thread = threading.get_ident()
    return previous


def is_listening() -> bool:
    return _State.listener is not None


def grad_enabled() -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())


@functools.cache
def watch_loaders() -> None:
    """Patch data loaders to report their fetches, once the script imports them."""
    when_imported("torch", _patch_loaders)
    when_imported("accelerate.data_loader", _patch_accelerate)
    # A forked worker has a copy of the listener, which must stay silent.
    os.register_at_fork(after_in_child=lambda: listen(None))


@functools.cache
def watch_checkpoints() -> None:
    """Patch the writers of checkpoints to report their saves, once the script imports them."""
    watch_writers(_saving)


def watch_training() -> None:
    """Report every kind of event of the supervised script, and record its early lack of memory."""
    watch_loaders()
    watch_checkpoints()
    _watch_updates()
    supervision.current.endings.append(record_early_failure)


@functools.cache
def _watch_updates() -> None:
    when_imported("torch", _patch_training)


def warn_of_failure(error: Exception) -> None:
    _log.warning(
        "scalability: recording failed, and training goes on without it or its limits: %s",
        describe_error(error),
    )


def _should_notify() -> bool:
    return (
        _State.listener is not None
        and not (_State.busy or _State.fetching)
        and threading.get_ident() == _State.thread
    )


def _dispatch(event: str, *arguments: Any) -> None:
    """Call the listener's method of this name. A listener that raises is removed."""
    listener = _State.listener
    if event == "backward":  # Whichever thread does this is the one that trains.
        _State.thread = threading.get_ident()
    if listener is None or not _should_notify():
        return
    _State.busy = True
    try:
        getattr(listener, event)(*arguments)
    except Exception as error:
        _State.listener = None
        warn_of_failure(error)
        listener.fail(error)
    finally:
        _State.busy = False


_notify: Callable[..., None] = _dispatch


@contextlib.contextmanager
def _saving() -> Iterator[None]:
    """Report a block as one save, unless it is part of another or runs in another thread."""
    if _State.saving or not _should_notify():
        yield
        return
    _notify("begin_save")
    _State.saving = True
    try:
        yield
    finally:
        _State.saving = False
        _notify("end_save")


class _Batches:
    """Wraps a loader's iterator. Its deletion reveals a `break`, even with persistent workers."""

    __slots__ = ("__weakref__", "_inner", "_source")
    _inner: Any
    _source: LoaderPass

    def __init__(self, inner: Any, source: LoaderPass) -> None:
        object.__setattr__(self, "_inner", inner)
        object.__setattr__(self, "_source", source)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        source = self._source
        if not _should_notify() or source.exhausted:
            return next(self._inner)
        _notify("begin_fetch", source)
        batch, _State.fetching = FAILED, True
        try:
            batch = next(self._inner)
            source.batches += 1
        except StopIteration:
            batch, source.exhausted = EXHAUSTED, True
            raise
        finally:
            _State.fetching = False
            _notify("end_fetch", source, batch)
        return batch

    def __del__(self) -> None:
        if self._source.alive and not sys.is_finalizing():
            self._source.dropped = True
            _notify("dropped", self._source)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._inner)


class _SizedBatches(_Batches):
    __slots__ = ()

    def __len__(self) -> int:
        return len(self._inner)


def _patch_loaders(torch: Any) -> None:
    global _notify
    # torch.compile must not trace the listener. This form waits with importing the compiler.
    _notify = getattr(torch, "_disable_dynamo", torch.compiler.disable)(_dispatch)
    loader = torch.utils.data.DataLoader
    kinds = [loader]
    for kind in kinds:
        kinds += kind.__subclasses__()
        _patch_iter(kind)

    def on_subclass(kind: type, /, **keywords: Any) -> None:
        super(loader, kind).__init_subclass__(**keywords)
        _patch_iter(kind)

    loader.__init_subclass__ = classmethod(on_subclass)


def _patch_accelerate(module: Any) -> None:
    # They fetch one batch ahead, so the loader inside them runs out a step early.
    for name in ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"):
        if hasattr(module, name):
            _patch_iter(getattr(module, name))


def _patch_iter(kind: Any) -> None:
    original = vars(kind).get("__iter__")
    if original is None or hasattr(original, "_scalability"):
        return

    @functools.wraps(original)
    def watched(loader: Any) -> Any:
        if not _should_notify():
            return original(loader)
        source = LoaderPass(loader)
        _notify("begin_fetch", source)
        _State.fetching = True
        try:
            inner = original(loader)
        finally:
            _State.fetching = False
            _notify("end_fetch", source, STARTED)
        return (_SizedBatches if hasattr(inner, "__len__") else _Batches)(inner, source)

    watched._scalability = True  # type: ignore[attr-defined]
    kind.__iter__ = watched


def _patch_training(torch: Any) -> None:
    make, backward = torch.optim.Optimizer.__init__, torch.autograd.backward
    train = torch.nn.Module.train

    @functools.wraps(make)
    def watched_make(optimizer: Any, *arguments: Any, **keywords: Any) -> None:
        make(optimizer, *arguments, **keywords)
        # Not torch's step hooks: they run inside its profiler mark, and twice in a subclass.
        patch_step(type(optimizer), position=0)
        supervision.current.has_optimizer = True
        _notify("made_optimizer")

    @functools.wraps(backward)
    def watched_backward(*arguments: Any, **keywords: Any) -> Any:
        if _State.in_backward:
            return backward(*arguments, **keywords)
        _notify("backward")
        _State.in_backward = True
        try:
            result = backward(*arguments, **keywords)
        finally:
            _State.in_backward = False
        if _State.deferred is not None:
            optimizer, _State.deferred = _State.deferred, None
            _notify("updated", optimizer)
        return result

    @functools.wraps(train)
    def watched_train(module: Any, mode: bool = True) -> Any:
        if torch.compiler.is_compiling() or _State.switching:
            return train(module, mode)
        _notify("set_mode", module, mode)
        _State.switching = True
        try:
            return train(module, mode)
        finally:
            _State.switching = False

    torch.optim.Optimizer.__init__, torch.autograd.backward = watched_make, watched_backward
    torch.nn.Module.train = watched_train
    patch_step(torch.amp.GradScaler, position=1)  # A step that it skips took its time too.


def patch_step(kind: Any, *, position: int) -> None:
    """Patch `kind.step` to report updates. `position` is the optimizer's among its arguments."""
    original = kind.step
    if hasattr(original, "_scalability"):
        return

    @functools.wraps(original)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        if _State.updating:
            return original(*arguments, **keywords)
        if not _State.in_backward:
            _notify("before_update")
        _State.updating = True
        try:
            result = original(*arguments, **keywords)
        finally:
            _State.updating = False
        _after_step(arguments[position] if len(arguments) > position else keywords["optimizer"])
        return result

    watched._scalability = True  # type: ignore[attr-defined]
    kind.step = watched


def _after_step(optimizer: Any) -> None:
    if _State.in_backward:  # One optimizer for each parameter, run by autograd's threads.
        _State.deferred = 0
    else:
        _notify("updated", id(optimizer))
