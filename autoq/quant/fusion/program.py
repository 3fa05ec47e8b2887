"""Runs captured programs: batch norm folded, activations fused, and tensors kept in int8 between layers."""

import itertools
import operator
from collections import defaultdict
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F

from autoq.quant.fusion.capture import Slot, Step
from autoq.quant.fusion.chain import Chain, Link, can_link
from autoq.quant.fusion.float_attention import attend
from autoq.quant.geometry import Geometry
from autoq.quant.kernels.base import ACTIVATIONS, Epilogue
from autoq.quant.layers.base import is_capturing
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.layers.linear import PackedFloatLinear
from autoq.quant.quantizer import QuantizedTensor, Quantizer

_PLAIN = (bool, int, float, str, type(None))


def _takes_codes(layer: Any) -> bool:
    return isinstance(layer, Int8Linear) and layer.geometry.pads_plainly and layer.choice.mode == "static"


def _to_float(value: Any, dims: int) -> Any:
    if not isinstance(value, QuantizedTensor):
        return value
    return value.decode().movedim(-1, 1) if dims else value.decode()


class Program:
    """Set as a module's `forward`. It runs the module's own code whenever the capture might no longer hold."""

    def __init__(
        self, module: nn.Module, steps: list[Step], int8_residuals: bool = False, attends: bool = False
    ) -> None:
        self.module, self.argument, steps = module, steps[0].name, steps[1:]
        names = {step.target for step in steps if step.op in ("layer", "call_module")} | {
            s.norm for s in steps if s.norm
        }
        self.parts = {name: module.get_submodule(name) for name in names}
        self.int8_residuals, self.attends = int8_residuals, attends
        inner = [part for part in module.modules() if part is not module]
        self.hooks = [table for part in inner for table in (part._forward_hooks, part._forward_pre_hooks)]
        self.children = [part._modules for part in module.modules() if part._modules]
        self.settings = [
            (part, name)
            for part in module.modules()
            for name, value in vars(part).items()
            if isinstance(value, _PLAIN) and (name == "training" or (part._modules and not name.startswith("_")))
        ]
        self.captured_as = [dict(children) for children in self.children], self._settings()
        readers: dict[str, list[Step]] = defaultdict(list)
        for step in steps:
            for name in step.reads:
                readers[name].append(step)
        self.last_reader = {name: found[-1].name for name, found in readers.items()}
        self.next_layer = {s.name: self._next_layer(s, readers) for s in steps if s.op == "layer"}
        self.stretches = [
            self._stretch(dims, list(group), readers) for dims, group in itertools.groupby(steps, self._dims)
        ]

    def _dims(self, step: Step) -> int | None:
        """Neighbouring steps with the same number here can be chained."""
        layer: Any = self.parts[step.target] if step.op == "layer" else None
        return layer.geometry.dims if can_link(layer) else None

    def _stretch(
        self, dims: int | None, steps: list[Step], readers: dict[str, list[Step]]
    ) -> tuple[Chain | None, list[Step]]:
        if dims is None:
            return None, steps
        names, parts = {step.name for step in steps}, cast(dict[Any, Any], self.parts)
        links = [Link(step, parts[step.target], parts.get(step.norm), self.next_layer[step.name]) for step in steps]
        return Chain(links, {name for name in names if any(r.name not in names for r in readers[name])}), steps

    def _next_layer(self, step: Step, readers: dict[str, list[Step]]) -> Int8Linear | None:
        """The layer in whose codes `step` can write its result, if everything that reads it can read those."""
        layer = self.parts[step.target]
        if not isinstance(layer, Int8Linear):
            return None
        dims, value, takers = layer.geometry.dims, Slot(step.name), []
        for reader in readers[step.name]:
            taker: Any = self.parts[reader.target] if reader.op == "layer" else None
            if not isinstance(taker, Int8Linear) or taker.geometry.dims != dims:
                return None
            if reader.args[0] == value:
                takers.append(taker)
        if not takers or not all(_takes_codes(t) and t.quantizer.same_as(takers[0].quantizer) for t in takers):
            return None
        added = any(value in reader.args[1:] for reader in readers[step.name])
        if added and not (self.int8_residuals and dims and takers[0].factor is None):
            return None
        return takers[0] if takers[0].geometry.inputs == layer.geometry.outputs else None

    def _settings(self) -> list[Any]:
        return [part.__dict__.get(name) for part, name in self.settings]

    def _holds(self) -> bool:
        return not any(self.hooks) and (self.children, self._settings()) == self.captured_as

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_capturing() or kwargs or len(args) != 1 or not isinstance(args[0], Tensor) or not self._holds():
            return type(self.module).forward(self.module, *args, **kwargs)
        values: dict[str, Any] = {self.argument: args[0]}
        for chain, steps in self.stretches:
            if chain and chain.run(values):
                self._forget(values, chain.inputs, steps)
                continue
            for step in steps:
                if step.op == "layer":
                    read = [item.name for item in step.args]
                    values[step.name] = self._layer(step, *(values[name] for name in read))
                else:
                    read = step.reads
                    inputs, named = fx.node.map_aggregate(
                        (step.args, step.kwargs), lambda item: values[item.name] if isinstance(item, Slot) else item
                    )
                    if step.op == "output":
                        return _plain(inputs[0])
                    values[step.name] = self._call(step, inputs, named)
                self._forget(values, read, [step])

    def _forget(self, values: dict[str, Any], read: list[str], done: list[Step]) -> None:
        for name in read:
            if any(step.name == self.last_reader[name] for step in done):
                values.pop(name, None)

    def _call(self, step: Step, inputs: Any, named: Any) -> Any:
        if step.op == "call_module":
            return self.parts[step.target](*inputs, **named)
        if step.op == "call_method":
            return getattr(inputs[0], step.target)(*inputs[1:], **named)
        if step.op == "get_attr":
            return operator.attrgetter(step.target)(self.module)
        if self.attends and step.target is F.scaled_dot_product_attention:
            return attend(*inputs, **named)
        return step.target(*inputs, **named)

    def _layer(self, step: Step, x: Any, *added: Any) -> Any:
        layer, norm = self.parts[step.target], self.parts.get(step.norm)
        if isinstance(layer, Int8Linear):
            taker = self.next_layer[step.name]
            y = _fused(layer, x, norm, added, step.activation, taker.quantizer if taker else None)
            if y is not None:
                return y
            added = tuple(_to_float(other, layer.geometry.dims) for other in added)
        if isinstance(layer, PackedFloatLinear) and norm and layer.geometry.pads_plainly and _is_batch(x, layer):
            y = layer.multiply(x, norm)
            y = y if layer.channels_last else y.contiguous()
        else:
            y = norm(layer(x)) if norm else layer(x)
        for other in added:
            y = y + other
        return ACTIVATIONS[step.activation](y) if step.activation else y


def _plain(value: Any) -> Any:
    """fx hands back its own immutable lists and dicts."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _is_batch(x: Tensor, layer: Any) -> bool:
    dims = layer.geometry.dims
    return x.dtype == torch.float32 and x.numel() > 0 and (not dims or x.dim() == dims + 2)


@lru_cache(maxsize=256)
def _output_shape(g: Geometry, shape: tuple[int, ...]) -> tuple[int, ...]:
    return g.output_shape(shape)


def _fused(
    layer: Int8Linear,
    x: Any,
    norm: nn.Module | None,
    added: tuple[Any, ...],
    activation: str | None,
    quantizer: Quantizer | None,
) -> Any:
    """The whole step in the layer's kernel, or None if this call does not fit it."""
    g = layer.geometry
    if not isinstance(x, QuantizedTensor):
        if not _is_batch(x, layer) or (g.dims and layer.choice.per_token):
            return None
        x = layer.encode(x if g.pads_plainly else g.pad(x))
    residual, fits = added[0] if added else None, True
    if added:
        shape = _output_shape(g, x.values.shape)
        if isinstance(residual, Tensor) and residual.dtype == torch.float32 and residual.dim() == len(shape):
            residual = residual.detach().movedim(1, -1) if g.dims else residual.detach()
            fits = residual.shape == shape
        else:
            fits = isinstance(residual, QuantizedTensor) and residual.values.shape == shape
    y: Any = layer.run(x, norm, Epilogue(residual, activation, quantizer) if fits else Epilogue())
    if isinstance(y, QuantizedTensor):
        return y
    if g.dims:
        y = y.movedim(-1, 1) if layer.channels_last else y.movedim(-1, 1).contiguous()
    if not fits:  # a sum that broadcasts
        y = y + _to_float(added[0], g.dims)
        y = ACTIVATIONS[activation](y) if activation else y
    return y
