"""Presents a model to torch's exporters: tensors in, tensors out, and axes that stay free."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autoq.errors import InputError
from autoq.quant.batches import Caller, inputs_of, named_tensors


def layout_of(output: Any, counter: list[int] | None = None) -> Any:
    """The output with each tensor replaced by its place in `named_tensors`."""
    counter = [] if counter is None else counter
    if isinstance(output, Tensor):
        counter.append(len(counter))
        return counter[-1]
    if isinstance(output, Mapping):
        return {str(key): layout_of(item, counter) for key, item in output.items()}
    return [layout_of(item, counter) for item in output] if isinstance(output, tuple | list) else None


class Flat(nn.Module):
    """Takes the batch's tensors by position, in the order of the model's own parameters."""

    def __init__(self, model: nn.Module, caller: Caller, batch: Any) -> None:
        super().__init__()
        if caller.forward:
            raise InputError("a model that is called through forward= cannot be exported; wrap that call in a module")
        args, kwargs = inputs_of(batch)
        if not all(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            raise InputError("only a model whose inputs are all plain tensors can be exported")
        parameters = inspect.signature(model.forward).parameters.values()
        own = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.model, self.positional = model, len(args)
        self.names = [own[place] if place < len(own) else f"input_{place}" for place in range(len(args))]
        self.names += sorted(kwargs, key=lambda name: own.index(name) if name in own else len(own))
        self.eval()

    def tensors(self, batch: Any) -> tuple[Tensor, ...]:
        args, kwargs = inputs_of(batch)
        return (*args, *(kwargs[name] for name in self.names[self.positional :]))

    def call(self, inputs: Sequence[Tensor]) -> Any:
        named = dict(zip(self.names[self.positional :], inputs[self.positional :], strict=True))
        return self.model(*inputs[: self.positional], **named)

    def forward(self, *inputs: Tensor) -> Any:
        output = self.call(inputs)
        return output if isinstance(output, Tensor) else tuple(named_tensors(output).values())

    def example(self, batches: Sequence[Any]) -> tuple[tuple[Tensor, ...], Any]:
        """Inputs to export with, and their `dynamic_shapes`. Axes are free where the model allows."""
        seen = [self.tensors(batch) for batch in batches]
        inputs = seen[0]
        if all(tensor.dim() and len(tensor) == 1 for tensor in inputs):  # an axis of size 1 would be frozen
            inputs = tuple(torch.cat([tensor, tensor]) for tensor in inputs)

        def is_free(place: int, axis: int) -> bool:
            tensor = inputs[place]
            varies = any(other[place].shape[axis : axis + 1] != tensor.shape[axis : axis + 1] for other in seen)
            return axis == 0 or varies or not tensor.is_floating_point() or tensor.dim() == 3

        shapes = [
            {axis: torch.export.Dim.AUTO for axis in range(t.dim()) if is_free(i, axis)} for i, t in enumerate(inputs)
        ]
        return tuple(tensor.clone() for tensor in inputs), (tuple(shapes),)
