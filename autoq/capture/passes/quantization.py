"""Decides where floats become codes: once for all layers that agree, and as early as can be."""

from dataclasses import replace

import torch

from autoq.capture.graph import Graph, Step
from autoq.capture.passes.target import Target
from autoq.capture.sizes import Int, hint, product
from autoq.capture.steps import MOST_CODES, Attention, Linear, Normalize, Pool, Quantized
from autoq.capture.views import Buffer, View
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.quantizer import Quantizer


def _quantizing(x: View, quantizer: Quantizer, group: Int, layers: tuple[str, ...]) -> Normalize:
    data = View.new(torch.uint8, x.shape)
    if quantizer.scale is not None and quantizer.zero is not None:
        return Normalize(
            x=x, codes=(Quantized(data, quantizer.scale, quantizer.zero, quantizer),), out=None, layers=layers
        )
    count = x.shape[0] // group if group else 1
    codes = Quantized(data, View.new(torch.float32, (count,)), View.new(torch.int32, (count,)), quantizer, group)
    ranges = None if quantizer.per_token else View.new(torch.float32, (x.shape[0], 2))
    return Normalize(x=x, codes=(codes,), ranges=ranges, out=None, layers=layers)


def add_quantizers(graph: Graph, target: Target) -> list[Step]:
    steps: list[Step] = []
    known: dict[tuple[View, Int], list[int]] = {}  # the places of the steps that quantize a matrix
    for step in graph.steps:
        if isinstance(step, Linear) and isinstance(step.layer, Int8Linear) and isinstance(step.x, View):
            # A convolution's windows overlap, so its "token" is a whole image or clip.
            quantizer, token = step.layer.quantizer, product(step.shape[1:-1]) if step.geometry.dims else 1
            places = known.setdefault((step.x, group := token if step.layer.choice.per_token else 0), [])
            place = next((p for p in places if steps[p].codes[0].quantizer.same_as(quantizer)), len(steps))  # type: ignore[attr-defined]
            if place == len(steps):
                places.append(place)
                steps.append(_quantizing(step.x, quantizer, group, ()))
            steps[place] = replace(steps[place], layers=steps[place].layers + step.layers)
            step = replace(step, x=steps[place].codes[0])  # type: ignore[attr-defined]
        steps.append(step)
    return steps


def _is_all_of(x: View, out: object) -> bool:
    """Whether a matrix is the one that a step writes."""
    return isinstance(out, View) and (x.buffer, x.shape, x.offset) == (out.buffer, out.shape, 0) and x.is_whole()


def _may_add_codes(target: Target, producer: Step, reader: Step | None, x: View) -> bool:
    if not (isinstance(producer, Linear) and isinstance(reader, Linear) and isinstance(reader.other, View)):
        return False
    int8 = all(isinstance(step.layer, Int8Linear) and step.geometry.dims for step in (producer, reader))
    names = *producer.layers, *reader.layers
    within = any(all(name.startswith(scope) for name in names) for scope in target.int8_residuals)
    return int8 and within and not reader.gates and _is_all_of(reader.other, x)


def hand_codes_on(graph: Graph, target: Target) -> list[Step]:
    """Where all who read a result take the same static codes, its step writes those, and no floats."""
    steps: dict[Step, Step | None] = {step: step for step in graph.steps}

    def hand_on(reader: Step, x: View, codes: Quantized) -> bool:
        producer, smoothed = graph.producer.get(x.buffer), codes.quantizer.factor is not None
        if not (isinstance(producer, Linear | Attention | Pool) and _is_all_of(x, producer.out)):
            return False
        adding = [other for other in graph.readers[x.buffer] if other is not reader]
        if not all(not smoothed and _may_add_codes(target, producer, other, x) for other in adding):
            return False
        changes: dict[str, Quantized] = {"out": codes}
        # The greatest code is the code of the greatest value.
        if isinstance(producer, Pool) and producer.reduction == "maximum" and isinstance(producer.x, View):
            earlier = codes._replace(data=View.new(torch.uint8, producer.x.shape))
            if not smoothed and len(graph.readers[producer.x.buffer]) == 1 and hand_on(producer, producer.x, earlier):
                changes["x"] = earlier
        for step, own in (producer, changes), *((other, {"other": codes}) for other in adding):
            steps[step] = replace(steps[step], **own)  # type: ignore[index, type-var]
        return True

    for step in graph.steps:
        quantizes = isinstance(step, Normalize) and step.codes and step.codes[0].quantizer.scale is not None
        if quantizes and isinstance(step, Normalize) and hand_on(step, step.x, step.codes[0]):
            steps[step] = None
    return [step for step in steps.values() if step]


def _in_wider_rows(step: Normalize) -> Normalize:
    """An image has too few channels to fill a vector, so its rows of pixels are quantized as rows of values."""
    (to,), lying = step.codes, step.x.buffer.shape
    if to.quantizer.scale is None or to.quantizer.factor is not None or len(lying) < 4 or hint(step.x.shape[1]) > 16:
        return step
    shape = product(lying[:-2]), product(lying[-2:])
    x, data = (View(view.buffer, shape, (shape[1], 1)) for view in (step.x, to.data))
    return replace(step, x=x, codes=(to._replace(data=data),)) if step.x.is_whole() else step


def merge_quantizers(graph: Graph, target: Target) -> list[Step]:
    """A row is quantized for all its readers in one visit: that of the norm that makes it, if there is one."""
    if target.library is None:
        return graph.steps
    steps: list[Step] = []
    visits: dict[Buffer, tuple[int, View]] = {}
    for step in graph.steps:
        if isinstance(step, Normalize) and step.kind:
            visits[step.out.buffer] = len(steps), step.out
        elif isinstance(step, Normalize) and not step.ranges:
            step = _in_wider_rows(step)
            place, rows = visits.get(step.x.buffer, (0, None))
            host = steps[place] if rows and (rows == step.x or _is_all_of(step.x, rows)) else None
            if isinstance(host, Normalize) and len(host.codes) < MOST_CODES:
                steps[place] = replace(
                    host, codes=host.codes + step.codes, layers=() if host.kind else host.layers + step.layers
                )
                continue
            visits[step.x.buffer] = len(steps), step.x
        steps.append(step)
    read = {view.buffer for step in steps for view in step.reads} | {view.buffer for view in graph.outputs}
    return [
        replace(s, out=None) if isinstance(s, Normalize) and s.out and s.out.buffer not in read else s for s in steps
    ]
