"""The steps of one generation after its prompt: in C where they can be, and else by a call of the step's module."""

from typing import Any

import torch
from torch import Tensor

from autoq.capture.executor import Executor
from autoq.capture.fused import Fused
from autoq.capture.generation.native_steps import NativeSteps, loop_of
from autoq.capture.trees import Tree, built
from autoq.engine.program.chooser import Chooser
from autoq.quant.kernels.engine import Engine

_PATIENCE = 6  # steps in a row that C may fail to take while their programs are being captured
_LONGEST_WAIT = 16  # steps between two tries of C, for a model whose steps it seems unable to take


class Stepper:
    """A context manager. A call of the module captures and checks a program, which C can then go on with."""

    def __init__(
        self, forward: Fused, engine: Engine, model_kwargs: dict[str, Any], has_beams: bool, keeps_state: bool
    ) -> None:
        """With `keeps_state`, `model_kwargs` and its cache are up to date at the end."""
        self._forward, self._engine, self._model_kwargs = forward, engine, model_kwargs
        self._has_beams, self._keeps_state = has_beams, keeps_state
        self._native: NativeSteps | None = None
        self._failures = 0  # tries of C since it last took a step
        self._steps_in_python = 0  # since then
        self._wait = 0

    def __enter__(self) -> "Stepper":
        return self

    def __exit__(self, *error: Any) -> None:
        self._leave_native(self._keeps_state)

    def _enter_native(self, input_ids: Tensor) -> NativeSteps | None:
        if self._wait:
            self._wait -= 1
        elif not self._native:
            self._native = NativeSteps.of(self._forward, self._engine, input_ids, self._model_kwargs, self._has_beams)
            self._wait = 0 if self._native else self._wait_after_failure()
        return self._native

    def _wait_after_failure(self) -> int:
        self._failures += 1
        return min(self._failures // _PATIENCE, _LONGEST_WAIT)

    def _leave_native(self, keeps_state: bool) -> None:
        native, self._native = self._native, None
        if native:
            try:
                if keeps_state:
                    native.update_model_kwargs()
            finally:
                native.close()

    def _call_module(self, input_ids: Tensor) -> Tensor:
        if self._native:
            self._wait = self._wait_after_failure()
            self._leave_native(keeps_state=True)
        self._steps_in_python += 1
        return self._forward(input_ids, self._model_kwargs)

    def obstacle(self) -> str | None:
        """Why the last steps ran in Python, unless they were only the first of their programs."""
        forward = self._forward
        if not self._steps_in_python:
            return None
        if isinstance(forward.last, str):
            return forward.last
        loop = loop_of(forward.variants[0], self._engine) if forward.variants else None
        if isinstance(loop, str):
            return f"C cannot repeat its step, since {loop}"
        if loop and self._has_beams and not loop.step.serves_beams:
            return "its beams cannot share a cache"
        return "no program fits two steps in a row" if self._steps_in_python > _PATIENCE else None

    def logits_after(self, input_ids: Tensor) -> Tensor:
        """One step, for a caller that chooses its own tokens."""
        native = self._enter_native(input_ids)
        if native and (logits := native.decode_step(input_ids)) is not None:
            self._failures = self._steps_in_python = 0
            return logits
        return self._call_module(input_ids).clone()

    def decode(self, chooser: Chooser, cache_name: str) -> None:
        """Until the chooser is finished."""
        while not chooser.is_finished:
            native = self._native or self._enter_native(torch.tensor(chooser.tokens, device="cpu"))
            if native and native.decode(chooser):
                self._failures = self._steps_in_python = 0
                continue
            chooser.choose(self._call_module(torch.tensor(chooser.tokens, device="cpu")).numpy())
            if chooser.parents is not None:
                cache, parents = self._model_kwargs[cache_name], torch.tensor(chooser.parents, device="cpu")
                if self._failures < _PATIENCE and isinstance(self._forward.last, Executor):
                    _reorder_in_its_layout(cache, parents)
                else:
                    cache.reorder_cache(parents)


def _reorder_in_its_layout(cache: Any, parents: Tensor) -> None:
    """Reordering makes a cache contiguous, and C needs a program that was captured for the layout in which it grows."""
    before = Tree(cache)
    cache.reorder_cache(parents)
    after = Tree(cache)
    if [x.shape for x in before.tensors] == [x.shape for x in after.tensors]:
        pairs = zip(before.tensors, after.tensors, strict=True)
        tensors = [new if new is old else torch.empty_like(old).copy_(new) for old, new in pairs]
        built(after.spec, tensors, dict(enumerate(after.containers)))
