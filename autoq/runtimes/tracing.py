"""Presents a model to torch's exporters: tensors in, tensors out, and axes that stay free."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from autoq.errors import InputError
from autoq.models.batches import distinct, named_tensors, relative_error, tensors_in
from autoq.models.caller import Caller, call
from autoq.runtimes.onnx.shape_bounds import ShapeBounds
from autoq.runtimes.shapes import with_size


def layout_of(output: Any, counter: list[int] | None = None) -> Any:
    """The output with each tensor replaced by its place in `named_tensors`."""
    counter = [] if counter is None else counter
    if isinstance(output, Tensor):
        counter.append(len(counter))
        return counter[-1]
    if isinstance(output, Mapping):
        keys = distinct(list(map(str, output)))
        return {key: layout_of(item, counter) for key, item in zip(keys, output.values(), strict=True)}
    return [layout_of(item, counter) for item in output] if isinstance(output, tuple | list) else None


class Flat(nn.Module):
    """Takes the batch's tensors by position, in the order of the model's own parameters."""

    def __init__(self, model: nn.Module, caller: Caller, batch: Any) -> None:
        super().__init__()
        if caller.forward:
            raise InputError("a model that is called through forward= cannot be exported; wrap that call in a module")
        args, kwargs = caller.inputs(batch)
        if not all(isinstance(value, Tensor) for value in (*args, *kwargs.values())):
            raise InputError("only a model whose inputs are all plain tensors can be exported")
        parameters = inspect.signature(model.forward).parameters.values()
        own = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.model, self.caller, self.positional = model, caller, len(args)
        self.names = [own[place] if place < len(own) else f"input_{place}" for place in range(len(args))]
        self.names += sorted(kwargs, key=lambda name: own.index(name) if name in own else len(own))
        self.eval()

    def tensors(self, batch: Any) -> tuple[Tensor, ...]:
        args, kwargs = self.caller.inputs(batch)
        return (*args, *(kwargs[name] for name in self.names[self.positional :]))

    def call(self, inputs: Sequence[Tensor]) -> Any:
        named = dict(zip(self.names[self.positional :], inputs[self.positional :], strict=True))
        return call(self.model, *inputs[: self.positional], **named)

    def forward(self, *inputs: Tensor) -> Any:
        output = self.call(inputs)
        return output if isinstance(output, Tensor) else tuple(named_tensors(output).values())

    def example(self, batches: Sequence[Any]) -> tuple[tuple[Tensor, ...], Any]:
        """Inputs to export with, and `dynamic_shapes` by which every axis is free where the model allows."""
        # An axis of size 1 would be frozen.
        inputs = min(map(self.tensors, batches), key=lambda own: sum(tensor.shape[1:].count(1) for tensor in own))
        if all(tensor.dim() and len(tensor) == 1 for tensor in inputs):
            inputs = tuple(torch.cat([tensor, tensor]) for tensor in inputs)
        shapes = tuple(dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO) for tensor in inputs)
        return tuple(tensor.clone() for tensor in inputs), (shapes,)

    def _export(self, inputs: tuple[Tensor, ...], shapes: Any) -> Any:
        program = torch.export.export(self, inputs, dynamic_shapes=(shapes,))
        if torch.__version__ < "2.10":
            # torch 2.9 cannot find `*inputs` under the name that its guards give them.
            program._guards_code = [code.replace("L['inputs']", "args") for code in program._guards_code]
        return program

    def exported(self, batches: Sequence[Any]) -> tuple[Any, dict[str, Tensor]]:
        """A program, and its inputs by name. If every axis cannot be free, those that no batch varies are fixed."""
        inputs, (shapes,) = self.example(batches)
        named, seen = dict(zip(self.names, inputs, strict=True)), list(map(self.tensors, batches))
        try:
            return self._export(inputs, shapes), named
        except Exception:
            varied = [{0, *(a for a in own if len({b[i].shape[a] for b in seen}) > 1)} for i, own in enumerate(shapes)]
            fewer = tuple(
                {axis: own[axis] for axis in own.keys() & free} for own, free in zip(shapes, varied, strict=True)
            )
            if fewer == shapes:
                raise
            return self._export(inputs, fewer), named

    @torch.no_grad()
    def checked(self, bounds: ShapeBounds, inputs: Mapping[str, Tensor], run: Callable[..., Any]) -> ShapeBounds:
        """Adds what export does not record: a branch on a size of 1, and axes that it froze. `run` runs the file."""
        conditions, frozen = list(bounds.conditions), []
        sizes = bounds.sizes({name: tensor.shape for name, tensor in inputs.items()})
        places = {axis: place for own in bounds.axes.values() for place, axis in enumerate(own)}

        def is_wrong(axes: Collection[str], may_fail: bool) -> bool:
            short = with_size(inputs, bounds.axes, axes, 1)
            if bounds.objection({n: t.shape for n, t in zip(inputs, short, strict=True)}):
                return False
            expected, found = _attempt(self, short), _attempt(run, short)
            return bool(expected and (found or not may_fail) and not relative_error(found, expected) < 1e-3)

        for axis in sizes:
            # Export may not notice that two inputs share an axis.
            alike = [other for other in sizes if (places[other], sizes[other]) == (places[axis], sizes[axis])]
            if is_wrong(alike, False):
                conditions.append([">=", axis, 2])
            elif len(alike) > 1 and is_wrong([axis], True):
                conditions.append(["or", [">=", axis, 2], ["==", next(o for o in alike if o != axis), 1]])
        for name, tensor in inputs.items():
            for place, size in enumerate(bounds.axes[name]):
                if isinstance(size, int) and size > 2:
                    along = [t.shape[place : place + 1] == (size,) for t in inputs.values()]
                    cut = [
                        t.narrow(place, 0, size - 1) if a else t for t, a in zip(inputs.values(), along, strict=True)
                    ]
                    frozen += [f"{tensor.shape[place]} as axis {place} of {name}"] * bool(_attempt(self, cut))
        return replace(bounds, conditions=conditions, frozen=frozen)


def _attempt(call: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    try:
        return list(tensors_in(call(*(tensor.clone() for tensor in inputs))))
    except Exception:
        return []
