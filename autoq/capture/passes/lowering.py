"""Gives each call that the engine can run its native step."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from autoq.capture.graph import Call, Graph, Step, views_in
from autoq.capture.layers import form_of
from autoq.capture.operations import ARITHMETIC
from autoq.capture.passes.emitter import Emitter, in_five_axes
from autoq.capture.passes.target import Target
from autoq.capture.sizes import product
from autoq.capture.steps import Concatenate, Linear, Lookup, Map, Normalize, Pool, Sum
from autoq.capture.views import Buffer, View, channels_last
from autoq.engine.native import jobs
from autoq.quant import machine
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.layers.linear import Bf16Linear

_MAPS = ("activation", "copy", "fill", "rotate", *ARITHMETIC.values())


def _in_float32(call: Call) -> bool:
    return all(view.dtype is torch.float32 for view in (*call.reads, call.out))


def rows_of(out: View, width: int) -> View:
    """A result's whole buffer, as a matrix."""
    return View(out.buffer, (out.buffer.size // width, width), (width, 1))


def is_vector(view: View | None, length: int) -> bool:
    return view is None or (
        (view.dtype, view.shape) == (torch.float32, (length,)) and (length == 1 or view.strides == (1,))
    )


def is_foldable(graph: Graph, norm: Call, channels: int) -> bool:
    """Threads read a batch norm's tensors before they wait for each other, so those must be the model's own."""
    return all(view.buffer in graph.constants and is_vector(view, channels) for view in views_in(norm.given["norm"]))


def _linear(target: Target, emit: Emitter, call: Call) -> Step | None:
    layer, x = target.layers[call.layers[0]], call.given["x"]
    form = form_of(layer)
    if form is None or (g := form.geometry) is None or not _in_float32(call):
        return None
    if isinstance(layer, Int8Linear):
        in_torch = not (target.library and layer.kernel == target.library.name)
        if in_torch and g.dims and layer.choice.per_token:
            return None
    else:
        weight, in_torch = form.weight, False
        readable = (
            weight is not None
            and weight.shape == g.stored_shape
            and (not (g.dims or g.weight_group) or weight.is_contiguous())
        )
        # oneDNN has the bf16 instructions, which the engine lacks.
        if not (target.library and readable and jobs.is_supported(g)) or (
            type(layer) is Bf16Linear and machine.has_bf16()
        ):
            return None
    before = g.before
    if not g.pads_plainly and (in_torch or g.padding_mode != "zeros"):
        sizes, before = g.padded_size(x.shape[2:]), g.padding
        x = emit.in_torch(g.pad, x, View.new(x.dtype, (*x.shape[:2], *sizes), channels_last(x.rank)))
    elif g.dims and not in_torch and (pad := emit.graph.call_for(x, "pad")) and pad.given["x"].shape[:2] == x.shape[:2]:
        x, before = pad.given["x"], tuple(map(sum, zip(before, pad.given["before"][2:], strict=True)))
        for width in *pad.given["before"], *pad.given["after"]:
            emit.guards.at_most(0, width)
    x = x.permuted(channels_last(x.rank)) if g.dims else x
    matrix = emit.matrix(x, dense=bool(g.dims), native=bool(target.library))
    shape, out = (*x.shape[:-1], g.inputs), rows_of(call.out, g.outputs)
    spatial: dict[str, Any] = {"before": before, "outputs": call.out.shape[2:] if g.dims else ()}
    return Linear(
        x=matrix, shape=shape, **spatial, layer=layer, form=form, in_torch=in_torch, layers=call.layers, out=out
    )


def _lookup(target: Target, emit: Emitter, call: Call) -> Step | None:
    form, x = form_of(target.layers[call.layers[0]]), call.given["x"]
    indices = x.reshaped((product(x.shape[:-1]), product(x.shape[-1:])))
    if not (form and indices and call.out.dtype is torch.float32 and x.dtype in (torch.int32, torch.int64)):
        return None
    if (
        form.weight is None
        or not form.weight.is_contiguous()
        or not form.table
        or form.table.inputs != call.out.shape[-1]
    ):
        return None
    return Lookup(indices=indices, form=form, layers=call.layers, out=rows_of(call.out, form.table.inputs))


def _norm(emit: Emitter, call: Call) -> Step | None:
    kind, x, weight, bias, eps = call.given.values()
    width = emit.guards.fixed(x.shape[-1])
    if not (_in_float32(call) and is_vector(weight, width) and is_vector(bias, width)):
        return None
    norm = {"weight": weight, "bias": bias, "eps": eps}
    return Normalize(x=emit.matrix(x), kind=kind, norm=norm, out=rows_of(call.out, width))


def _batch_norm(emit: Emitter, call: Call) -> Step | None:
    x = call.given["x"].permuted(channels_last(call.out.rank))
    width = emit.guards.fixed(x.shape[-1])
    if not (_in_float32(call) and is_foldable(emit.graph, call, width)):
        return None
    return Normalize(x=emit.matrix(x), kind="batch_norm", norm=call.given["norm"], out=rows_of(call.out, width))


def _pool(emit: Emitter, call: Call) -> Step | None:
    x, g, reduction = call.given.values()
    if not _in_float32(call):
        return None
    x, out = x.permuted(channels_last(x.rank)), rows_of(call.out, g.inputs)
    shape, matrix = (*x.shape[:-1], g.inputs), emit.matrix(x, dense=True)
    return Pool(x=matrix, shape=shape, outputs=call.out.shape[2:], geometry=g, reduction=reduction, out=out)


def _sum(emit: Emitter, call: Call) -> Step | None:
    x, axes, kind = call.given.values()
    lying, places = x.permuted(x.order), sorted(map(x.order.index, axes))
    parts = lying.shape[: places[0]], lying.shape[places[0] : places[-1] + 1], lying.shape[places[-1] + 1 :]
    found = lying.reshaped([*map(product, parts)])
    fits = _in_float32(call) and kind != "other" and len(parts[1]) == len(axes) and parts[2]
    return Sum(x=found, averages=kind == "mean", out=call.out) if fits and found and found.strides[2] == 1 else None


def _concatenate(emit: Emitter, call: Call) -> Step | None:
    parts, axis = call.given.values()
    if any(view.dtype is not torch.float32 for view in (*parts, call.out)):
        return None
    starts = [sum(part.shape[axis] for part in parts[:place]) for place in range(len(parts))]
    places = [call.out.narrowed(axis, start, part.shape[axis]) for start, part in zip(starts, parts, strict=True)]
    pairs = [in_five_axes([part.broadcast(to.shape, emit.guards)], to) for part, to in zip(parts, places, strict=True)]
    if not all(pairs):
        return None
    sources, out = zip(*pairs, strict=True)
    return Concatenate(parts=sources, out=out)


def _map(emit: Emitter, call: Call) -> Step | None:
    given, out, operation = call.given, call.out, call.operation
    if out.dtype is not torch.float32 or not in_five_axes([], out):
        return None
    if operation == "fill":
        kept, filled = map(emit.floats, (given["a"], given["fill"])[:: 1 if given["masking"] == "fills" else -1])
        operands = [kept, given["mask"] if given["mask"].dtype is torch.bool else None, filled]
    else:
        operands = [emit.floats(given[name]) for name in "abc" if name in given]
    views = [view.broadcast(out.shape, emit.guards) for view in operands if view]
    if len(views) < len(operands):
        return None
    if operation != "copy":
        inner = [axis for axis in out.order if out.shape[axis] != 1][-1:]
        if operation == "rotate" and inner != [out.rank - 1]:
            return None
        views = [v if all(v.strides[axis] in (0, 1) for axis in inner) else emit.copy(v, out.order) for v in views]
    *views, out = in_five_axes(views, out) or [out]
    own = "copy" if operation == "activation" else operation
    return Map(operation=own, operands=tuple(views), activation=given.get("name"), out=out)


_NATIVE = {"norm": _norm, "pool": _pool, "reduce": _sum, "cat": _concatenate}


def lower_layers(graph: Graph, target: Target) -> list[Step]:
    native = _NATIVE | {"lookup": partial(_lookup, target)} if target.library else {}
    return Emitter(graph).lowered(native | {"linear": partial(_linear, target)})


def lower_elementwise(graph: Graph, target: Target) -> list[Step]:
    """For what no epilogue has taken in."""
    rules = dict.fromkeys(_MAPS, _map) | {"batch_norm": _batch_norm}
    return Emitter(graph).lowered(rules) if target.library else graph.steps


def after_layers(graph: Graph) -> set[Buffer]:
    found: set[Buffer] = set()
    for step in graph.steps:
        if step.layers or any(view.buffer in found for view in step.reads):
            found.update(step.writes)
    return found


def leave_preludes(graph: Graph, target: Target) -> list[Step]:
    """Masks and positions are worked out partly in torch. Each is then left to torch whole, to save native calls."""
    late, for_torch, steps = after_layers(graph), set[Buffer](), []
    for step in reversed(graph.steps):
        stays = isinstance(step, Call) and (
            step.operation not in (*_MAPS, *_NATIVE, "batch_norm", "pad") or for_torch & {*step.writes}
        )
        if stays and not late.intersection(step.writes):
            step = replace(step, operation="")  # type: ignore[call-arg]
            for_torch.update(view.buffer for view in step.reads)
        steps.append(step)
    return steps[::-1]
