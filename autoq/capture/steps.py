"""The steps that run in native code. A matrix is a view of [rows, width] whose columns lie side by side."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from autoq.capture.graph import Step
from autoq.capture.layers import LayerForm
from autoq.capture.sizes import Int, product
from autoq.capture.views import Shape, View
from autoq.engine.native import jobs
from autoq.engine.native.jobs import Job
from autoq.quant.geometry import Geometry
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.quantizer import Quantizer

MOST_CODES = 3  # the ways in which one Normalize job can quantize its rows
MOST_DEMANDS = 4  # of one Select job


class Quantized(NamedTuple):
    """A matrix of codes. Each `group` of its rows has a scale and a zero; 0 means that all rows share them."""

    data: View
    scale: View | Tensor
    zero: View | Tensor
    quantizer: Quantizer
    group: Int = 0

    @property
    def shape(self) -> Shape:
        return self.data.shape


Matrix = View | Quantized


class Mask(NamedTuple):
    values: View  # [batch, heads, queries, keys]
    masking: str
    fill: float


def _matrix(x: Matrix | None) -> dict[str, Any] | None:
    if isinstance(x, Quantized):
        return x.quantizer.matrix(x.data, x.scale, x.zero, x.shape[1], x.group)  # type: ignore[arg-type]
    return None if x is None else {"data": x, "stride": x.strides[0]}


def _heads(x: View) -> dict[str, Any]:
    return {"data": x} | dict(zip(("batch", "head", "row"), x.strides, strict=False))


def _mask(mask: Mask) -> dict[str, Any]:
    return _heads(mask.values) | {"masking": mask.masking, "fill": mask.fill}


def _type(tensor: Tensor | View) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@dataclass(frozen=True, eq=False, kw_only=True)
class Native(Step):
    chosen: View | None = None  # which rows to work on, from a Select

    @abstractmethod
    def jobs(self) -> list[Job]: ...

    def _rows(self, count: Int) -> dict[str, Any]:
        return {"count": count, "chosen": self.chosen}


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Native):
    """A linear layer or convolution, and then in this order: batch norm, `other` added or multiplied, activation."""

    x: Matrix
    shape: Shape  # the input's, channels last
    before: Shape  # the zeros before each spatial axis. As many follow as `outputs`, the spatial sizes, call for.
    outputs: Shape
    layer: nn.Module
    form: LayerForm
    in_torch: bool = False  # its kernel is not the engine's
    norm: Mapping[str, Any] | None = None
    other: Matrix | None = None
    gates: bool = False
    activation: str | None = None

    @property
    def geometry(self) -> Geometry:
        assert self.form.geometry
        return self.form.geometry

    def jobs(self) -> list[Job]:
        g, (_, weight, scale, bias, _) = self.geometry, self.form
        if isinstance(self.layer, Int8Linear):
            weights = self.layer.packed.fields
        else:
            assert weight is not None
            weights = jobs.weights(weight, g)
        then = {"scale": jobs.vector(scale, g.outputs), "bias": jobs.vector(bias, g.outputs), "norm": self.norm}
        after = {"other": _matrix(self.other), "gates": self.gates, "activation": self.activation}
        rows = self._rows(self.out.shape[0])
        return [
            jobs.product(
                g,
                rows,
                _matrix(self.x),
                jobs.windows(g, self.shape[1:-1], self.outputs, self.before),
                weights,
                then | after | {"out": _matrix(self.out)},
            )
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Native):
    x: Matrix
    shape: Shape  # the input's, channels last
    outputs: Shape  # the spatial sizes
    geometry: Geometry
    reduction: str

    def jobs(self) -> list[Job]:
        fields = {"images": self.shape[0], "channels": self.shape[-1], "reduction": self.reduction}
        windows = jobs.windows(self.geometry, self.shape[1:-1], self.outputs, self.geometry.before)
        more = {"x": _matrix(self.x), "windows": windows, "then": {"out": _matrix(self.out)}}
        return [Job("Window", fields | more, 32 * product(self.shape))]


@dataclass(frozen=True, eq=False, kw_only=True)
class Normalize(Native):
    """With no `kind`, it only quantizes."""

    written: ClassVar[tuple[str, ...]] = ("out", "codes", "ranges")

    x: View
    kind: str | None = None
    norm: Mapping[str, Any] | None = None
    activation: str | None = None
    codes: tuple[Quantized, ...] = ()
    ranges: View | None = None  # each row's, where its one quantizer measures groups of rows

    def jobs(self) -> list[Job]:
        (rows, width), x, first = self.x.shape, _matrix(self.x), []
        if self.ranges:
            to = self.codes[0]
            first = jobs.measuring(x, rows, width, _matrix(to), to.quantizer.symmetric, self.ranges)  # type: ignore[arg-type]
        codes = [
            {"to": _matrix(to), "symmetric": to.quantizer.symmetric}
            | {"range": "given" if self.ranges or to.quantizer.scale is not None else "measured"}
            for to in self.codes
        ]
        fields = {"rows": self._rows(rows), "x": x, "width": width, "kind": self.kind, "norm": self.norm}
        more = {"activation": self.activation, "out": self.out, "codes": codes}
        return [*first, Job("Normalize", fields | more, 16 * rows * width)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Native):
    """The queries, keys and values are [batch, heads, tokens, width]."""

    q: View
    k: View
    v: View
    masks: tuple[Mask, ...]
    causal: bool
    scale: float
    blind: float  # what a query that sees no key gets
    int8: bool
    query_spans: View | None = None
    key_spans: View | None = None

    def jobs(self) -> list[Job]:
        (batch, heads, queries, width), (_, own_heads, keys, value_width) = self.q.shape, self.v.shape
        fields = {
            name: getattr(self, name) for name in ("causal", "scale", "blind", "int8", "query_spans", "key_spans")
        }
        fields |= {"q": _heads(self.q), "k": _heads(self.k), "v": _heads(self.v), "out": _matrix(self.out)}
        fields |= {"batch": batch, "heads": heads, "shared": heads // own_heads, "queries": queries, "keys": keys}
        fields |= {"width": width, "value_width": value_width, "masks": [*map(_mask, self.masks)]}
        return [Job("Attention", fields, 8 * product(self.q.shape) * keys)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(Native):
    """Its views all have the same five axes."""

    operation: str
    operands: tuple[View, ...]
    activation: str | None = None

    def jobs(self) -> list[Job]:
        views = dict(zip("abc", self.operands, strict=False)) | {"out": self.out}
        fields: dict[str, Any] = {name: {"data": view, "stride": view.strides} for name, view in views.items()}
        fields |= {"rows": self._rows(product(self.out.shape[:3])), "size": self.out.shape}
        fields |= {"operation": self.operation, "activation": self.activation}
        return [Job("Map", fields, 8 * product(self.out.shape))]


@dataclass(frozen=True, eq=False, kw_only=True)
class Concatenate(Native):
    parts: tuple[View, ...]

    def jobs(self) -> list[Job]:
        pairs = zip(self.parts, self.out, strict=True)
        return [job for part, out in pairs for job in Map(operation="copy", operands=(part,), out=out).jobs()]


@dataclass(frozen=True, eq=False, kw_only=True)
class Sum(Native):
    """Over the middle of three axes."""

    x: View
    averages: bool

    def jobs(self) -> list[Job]:
        sizes = dict(zip(("outer", "count", "width"), self.x.shape, strict=True))
        fields = {"x": self.x, "outer_stride": self.x.strides[0], "stride": self.x.strides[1], "out": self.out}
        return [Job("Sum", sizes | fields | {"averages": self.averages}, 4 * product(self.x.shape))]


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(Native):
    indices: View  # of two axes
    form: LayerForm

    def jobs(self) -> list[Job]:
        (_, table, scale, offset, g), indices = self.form, self.indices
        assert g and table is not None and table.dtype is (torch.float32 if scale is None else torch.uint8)
        entries, width, rows = g.outputs, g.inputs, product(indices.shape)
        fields = {"rows": self._rows(rows), "indices": indices, "type": _type(indices), "inner": indices.shape[1]}
        fields |= {"outer_stride": indices.strides[0], "inner_stride": indices.strides[1], "out": self.out}
        fields |= {"scale": jobs.vector(scale, entries), "offset": jobs.vector(offset, entries)}
        fields |= {"table": jobs.weights(table, g), "width": width}
        return [Job("Lookup", fields, 8 * rows * width)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Select(Native):
    """Writes each sequence's span of tokens, and the list of their rows. A demand is a mask, or a start and a stop."""

    demands: tuple[Any, ...]
    batch: Int
    tokens: Int

    def jobs(self) -> list[Job]:
        demands = [
            {"mask": _mask(demand), "heads": demand.values.shape[1], "queries": demand.values.shape[2]}
            if isinstance(demand, Mask)
            else {"start": demand[0], "stop": demand[1]}
            for demand in self.demands
        ]
        fields = {"demands": demands, "batch": self.batch, "tokens": self.tokens}
        return [Job("Select", fields | {"spans": self.out[0], "chosen": self.out[1]}, 0)]
