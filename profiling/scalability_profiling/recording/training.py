"""Record what the script trains: survey its objects once, then watch a few of its steps."""

from __future__ import annotations

import gc
import importlib
import itertools
import math
import sys
from collections import Counter
from typing import Any

from scalability_profiling.device import cuda
from scalability_profiling.recording import supervision
from scalability_profiling.recording.flops import compiled
from scalability_profiling.recording.flops.operators import precision_of
from scalability_profiling.recording.flops.tally import Tally, is_training_pass
from scalability_profiling.recording.guard import guarded
from scalability_profiling.recording.model import Model, find_model
from scalability_profiling.recording.pipelines import describe_pipeline
from scalability_profiling.recording.replicas import describe_layout
from scalability_profiling.recording.settings import Settings
from scalability_profiling.recording.survey import LiveObjects
from scalability_profiling.recording.tokens import StepSample
from scalability_profiling.shared.masking.known import known_secrets
from scalability_profiling.shared.masking.records import mask_words
from scalability_profiling.shared.spool.writer import SpoolWriter

NEVER = sys.maxsize
#: Steps are watched ever more rarely: each so many times later than the last.
_SPACING = 1.25
#: A count is tried in so many steps. Compiled code shows its tokens only while it is counted, so
#: there up to so many counts tell whether lengths vary.
_MAX_ATTEMPTS, _COMPILED_COUNTS = 6, 3
#: The most that is stored: arguments, characters of each, and names of uncounted operators.
_MAX_ARGUMENTS, _MAX_CHARACTERS, _MAX_HOLES = 200, 200, 6
ESTIMATED_TOKENS = (
    "The steps differ in their tokens, so unless --tokens-per-step is given, tokens a second are "
    "an estimate: the mean of a sample of steps."
)
_MODE = "scalability_profiling.recording.flops.mode"
_surveys = itertools.count()


class TrainingWatch:
    """Counts the FLOPs of one early step, and notes the tokens and precision of a few more."""

    def __init__(self, spool: SpoolWriter, settings: Settings) -> None:
        self._spool = spool
        #: The stopwatch calls `begin_step` from this step on.
        self.next_step = 1
        self.surveyed = False
        #: What the running step has shown, if it is watched.
        self.sample: StepSample | None = None
        #: The fields of `SeenModel`, as they are stored.
        self._seen: dict[str, Any] = {
            name: [] for name in ("counts", "tokens", "lengths", "weights")
        }
        self._seen["precision"] = None
        self._step = 0
        self._model: Model | None = None
        self._tally: Tally | None = None
        self._hook: Any = None
        self._attempts_left = _MAX_ATTEMPTS if settings.profile else 0
        reason = "the job ended before a step was counted"
        if not settings.profile:
            reason = "profile=False turned counting off"
        if settings.flops_per_step:
            self._attempts_left = 0
        self._update(arguments=_arguments(), flops_reason=reason)

    def survey(self) -> None:
        """Describe the script's objects. Call it after a step, when all of them have been built."""
        self.surveyed, uses_torch = True, supervision.has_used_torch()
        objects = LiveObjects()
        with guarded(self._spool, "Finding the model"):
            if uses_torch and _may_hold_earlier_trial(objects):
                objects.forget()
                if gc.collect():
                    gc.collect()  # FSDP's state goes only once its module has gone.
            for what, describe in (("layout", describe_layout), ("pipeline", describe_pipeline)):
                with guarded(self._spool, f"Describing the {what}"):
                    describe(self._spool, objects)
            if uses_torch and (model := find_model(objects)):
                self._adopt(model, graphed=bool(objects.of(*cuda.GRAPH_CLASS)))
        objects.forget()
        if self._model is None:
            self.next_step = NEVER
            self._update(flops_reason="no model was found that an optimizer trains")

    def begin_step(self, step: int, *, may_count: bool, has_room: bool) -> bool:
        """Begin to watch a step. Returns whether it is watched.

        `may_count` allows a first count, which slows the step, and `has_room` further ones.
        """
        self.abandon()
        if self._model is None:
            return False
        self._step, self.next_step = step, math.floor(step * _SPACING) + 1
        with guarded(self._spool, "Watching a step"):
            is_compiled = compiled.has_compiled()
            self.sample = sample = StepSample(self._model)
            if self._attempts_left and (has_room if self._seen["counts"] else may_count):
                self._start_count(Tally(self._model, sample, compiled=is_compiled))
            if not is_compiled:  # Compiled code would be compiled again for a hook.
                modules = sys.modules["torch.nn.modules.module"]
                self._hook = modules.register_module_forward_hook(self._see_module)
        if self._hook is None and self._tally is None:
            self.sample = None
        return self.sample is not None

    def end_step(self, *, whole: bool) -> bool:
        """End the watched step, and use it if it is `whole`. Returns whether counting slowed it."""
        sample, tally = self.sample, self._tally
        self.abandon()
        if whole and sample:
            with guarded(self._spool, "Watching a step"):
                self._keep(sample, tally)
        return bool(tally and tally.calls)

    def abandon(self) -> None:
        """Take the hook and the counter out of the script."""
        if self._hook is not None:
            self._hook.remove()
        if _MODE in sys.modules:
            sys.modules[_MODE].stop()
        self.sample = self._tally = self._hook = None

    def _adopt(self, model: Model, *, graphed: bool) -> None:
        self._model = model
        if graphed and self._attempts_left:
            self._attempts_left = 0
            self._update(flops_reason="CUDA graphs hide the step's operators")
        precision = precision_of(compiled.narrowest_dtype(), model.device_type)
        self._update(**model.sizes, precision=precision)

    def _start_count(self, tally: Tally) -> None:
        left, self._attempts_left = self._attempts_left - 1, 0
        if reason := compiled.why_uncountable():
            self._update(flops_reason=reason)
            return
        self._attempts_left = left
        if importlib.import_module(_MODE).start(tally):
            self._tally = tally
        else:
            self._update(flops_reason="the script runs under a dispatch mode of its own")

    def _see_module(self, module: Any, arguments: tuple[Any, ...], result: Any) -> None:
        """Note a module's ids, or the precision of its product. torch calls this after each."""
        torch, sample = sys.modules["torch"], self.sample
        if torch.compiler.is_compiling() or sample is None or sample.suspended:
            return
        attributes = vars(module)
        if "num_embeddings" in attributes:
            is_recomputed = torch._C._current_autograd_node() is not None
            if arguments and is_training_pass() and not is_recomputed:
                sample.see_ids(module, arguments[0])
            return
        widths = [attributes.get(name) for name in ("out_features", "out_channels", "nf")]
        width = next((width for width in widths if isinstance(width, int)), None)
        if width and isinstance(result, torch.Tensor):
            sample.widths.add(width)
            # A layer that multiplies in fp8 returns a wider type.
            dtype = "float8" if "Float8" in type(module).__name__ else result.dtype
            is_convolution = "out_channels" in attributes
            precision = precision_of(dtype, result.device.type, convolution=is_convolution)
            sample.weights_by_precision[precision] += width

    def _keep(self, sample: StepSample, tally: Tally | None) -> None:
        tokens, lengths = sample.tokens()
        if tokens:
            weights = self._seen["weights"]
            self._update(
                tokens=[*self._seen["tokens"], tokens],
                lengths=sorted({*self._seen["lengths"], *lengths}),
                weights=[*weights, self._step - sum(weights)],
            )
            if len(set(self._seen["tokens"])) > 1:
                self._spool.note(ESTIMATED_TOKENS, log=False)
        shares: Counter[Any] = tally.flops_by_precision if tally else Counter()
        if not shares and self._seen["precision"] is None:
            shares = sample.weights_by_precision
        if shares:
            self._update(precision=shares.most_common(1)[0][0])
        if tally:
            self._keep_count(tally, tokens)
        if not (self._attempts_left or self._seen["tokens"]) and (
            shares or self._seen["precision"]
        ):
            self.next_step = NEVER

    def _keep_count(self, tally: Tally, tokens: int) -> None:
        own, repeated = tally.totals()
        if holes := tally.holes():
            self._attempts_left = 0
            lacking = ", ".join(holes[:_MAX_HOLES]) + (" and more" if holes[_MAX_HOLES:] else "")
            self._update(counts=[], flops_reason=f"the count would lack {lacking}")
        elif own or repeated:
            count = {"own_flops": own, "repeated_flops": repeated, "tokens": tokens}
            counts = [*self._seen["counts"], count]
            if not (tokens and compiled.has_compiled() and len(counts) < _COMPILED_COUNTS):
                self._attempts_left = 0
            self._update(counts=counts, flops_reason=None)
        elif not self._seen["counts"]:
            if tally.calls:  # Else the step was passed over, as in a resumed job.
                self._attempts_left = 0
            self._update(flops_reason="the counted step multiplied no matrices")

    def _update(self, **facts: Any) -> None:
        self._seen = self._seen | facts
        self._spool.describe(model=self._seen)


def _may_hold_earlier_trial(objects: LiveObjects) -> bool:
    """Return whether another training's objects may still await the garbage collector."""
    return next(_surveys) > 0 or len(objects.of("torch.optim.optimizer", "Optimizer")) > 1


def _arguments() -> list[str]:
    """Return the script's arguments. They are masked first, since a cut could hide a secret."""
    words = mask_words([str(word) for word in sys.argv[1 : _MAX_ARGUMENTS + 1]], known_secrets())
    return [word[:_MAX_CHARACTERS] for word in words]
