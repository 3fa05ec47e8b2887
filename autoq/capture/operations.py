"""The torch functions whose meaning the passes rely on. Each rule has its function's signature.

A rule says what a call does, and its result's shape and layout. It returns None for a call that it does not cover.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from autoq.capture.sizes import Guards, Int, Size, hint
from autoq.capture.views import Shape, View, broadcast_shape, channels_last
from autoq.quant.geometry import Geometry

TOKENS_FIRST = [2, 0, 1, 3]  # a key-value cache that lies so can grow where it is
ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "times", "div": "divide", "true_divide": "divide"}
_POINTWISE = {
    *ARITHMETIC,
    *("rsub", "rdiv", "rtruediv", "neg", "abs", "pow", "square", "sqrt", "rsqrt", "reciprocal", "exp", "erf"),
    *("tanh", "sigmoid", "relu", "relu6", "hardtanh", "clamp", "clip", "clamp_min", "gelu", "silu", "hardswish"),
    *("hardsigmoid", "leaky_relu", "elu", "mish", "softplus", "masked_fill", "where", "cos", "sin"),
}


class Operation(NamedTuple):
    name: str
    shape: Shape
    order: Sequence[int] | None = None  # of the axes in memory
    given: dict[str, Any] = {}  # noqa: RUF012 (never changed)


def _each(value: Any, dims: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * (dims // len(values))


class Operations:
    def __init__(self, guards: Guards, made_by: Callable[[View], str]) -> None:
        self._guards, self._made_by = guards, made_by

    def of(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Operation | None:
        if name in _POINTWISE and "out" not in kwargs:
            return self._pointwise(name, args, kwargs)
        rule = None if name == "of" or name.startswith("_") else getattr(self, name, None)
        return rule(*args, **kwargs) if rule else None

    def _pointwise(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Operation | None:
        views = [value for value in (*args, *kwargs.values()) if isinstance(value, View)]
        if name == "where" and len(args) != 3:
            return None
        shape = broadcast_shape([view.shape for view in views], self._guards)
        order = next((view.order for view in views if view.shape == shape and 0 not in view.strides), None)
        if name in ARITHMETIC and len(args) == 2 and not kwargs:
            return Operation(ARITHMETIC[name], shape, order, {"a": args[0], "b": args[1]})
        if name in ("masked_fill", "where") and len(args) == 3:
            x, mask, fill = args if name == "masked_fill" else (args[1], args[0], args[2])
            masking = "fills" if name == "masked_fill" else "keeps"
            return Operation("fill", shape, order, {"a": x, "mask": mask, "fill": fill, "masking": masking})
        return Operation("pointwise", shape, order)

    def layer_norm(
        self, input: View, normalized_shape: Sequence[Int], weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Operation | None:
        given = {"kind": "layer_norm", "x": input, "weight": weight, "bias": bias, "eps": eps}
        fits = len(normalized_shape) == 1 and self._guards.equal(normalized_shape[0], input.shape[-1])
        return Operation("norm", input.shape, None, given) if fits else None

    def rms_norm(self, input: View, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Operation | None:
        found = self.layer_norm(input, normalized_shape, weight, None, 2.0**-23 if eps is None else eps)
        return found and found._replace(given=found.given | {"kind": "rms_norm"})

    def batch_norm(
        self, input: View, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
        training: bool = False, momentum: Any = 0.1, eps: float = 1e-5,
    ) -> Operation | None:  # fmt: skip
        norm = {"mean": running_mean, "variance": running_var, "weight": weight, "bias": bias, "eps": eps}
        known = Operation("batch_norm", input.shape, channels_last(input.rank), {"x": input, "norm": norm})
        return None if training else known

    def scaled_dot_product_attention(
        self, query: View, key: View, value: View, attn_mask: View | None = None, dropout_p: float = 0.0,
        is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
    ) -> Operation | None:  # fmt: skip
        if not query.rank == key.rank == value.rank in (3, 4) or hint(key.shape[0]) > hint(query.shape[0]):
            return None
        given = {"q": query, "k": key, "v": value, "mask": attn_mask, "causal": is_causal, "scale": scale}
        shape, order = (*query.shape[:-1], value.shape[-1]), (0, 2, 1, 3) if query.rank == 4 else None
        return Operation("attention", shape, order, given)

    def softmax(self, input: View, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Operation | None:
        return Operation("softmax", input.shape, None, {"x": input}) if dim in (-1, input.rank - 1) else None

    def matmul(self, a: View, b: View) -> Operation | None:
        if min(a.rank, b.rank) < 2:
            return None
        self._guards.equal(a.shape[-1], b.shape[-2])
        shape = (*broadcast_shape([a.shape[:-2], b.shape[:-2]], self._guards), a.shape[-2], b.shape[-1])
        attends = len(shape) == 4 and self._made_by(a) == "softmax"  # its heads will be put side by side
        return Operation("matmul", shape, (0, 2, 1, 3) if attends else None, {"a": a, "b": b})

    bmm = matmul

    def einsum(self, equation: str, a: View, b: View) -> Operation | None:
        operands, _, result = equation.replace(" ", "").partition("->")
        left, right = operands.split(",")
        summed = set(left) - set(result)
        if len(summed) != 1 or len(set(result)) != len(result) or "." in equation:
            return None
        wanted = result[:-1] + min(summed), result[:-2] + min(summed) + result[-1]
        if [sorted(left), sorted(right)] != [sorted(axes) for axes in wanted]:
            return None
        return self.matmul(a.permuted([*map(left.index, wanted[0])]), b.permuted([*map(right.index, wanted[1])]))

    def cat(self, tensors: Sequence[View], dim: int = 0) -> Operation | None:
        parts = [part for part in tensors if part.shape != (0,)]  # torch passes over those
        shape, dim = list(parts[0].shape), dim % parts[0].rank
        for part in parts[1:]:
            for axis, size in enumerate(part.shape):
                shape[axis] = shape[axis] + size if axis == dim else shape[axis]
                if axis != dim:
                    self._guards.equal(size, shape[axis])
        order = parts[-1].order if 0 not in parts[-1].strides else None
        if len(parts) == 2 and (len(shape), dim) == (4, 2):
            order = TOKENS_FIRST
        return Operation("cat", tuple(shape), order, {"parts": parts, "axis": dim})

    concat = concatenate = cat

    def pad(self, input: View, pad: Sequence[Int], mode: str = "constant", value: Any = None) -> Operation | None:
        before, after = ((*[0] * (input.rank - len(pad) // 2), *pad[side::2][::-1]) for side in (0, 1))
        shape = tuple(map(sum, zip(input.shape, before, after, strict=True)))
        zeros = mode == "constant" and not value and min(map(hint, pad)) >= 0
        return Operation("pad" if zeros else "", shape, None, {"x": input, "before": before, "after": after})

    def _reduction(self, x: View, dim: Any, keepdim: bool, kind: str) -> Operation | None:
        axes = sorted(axis % x.rank for axis in (dim if isinstance(dim, tuple | list) else [dim]))
        kept = [axis for axis in range(x.rank) if keepdim or axis not in axes]
        shape = tuple(1 if axis in axes else x.shape[axis] for axis in kept)
        order = [kept.index(axis) for axis in x.order if axis in kept]
        return Operation("reduce", shape, order, {"x": x, "axes": axes, "kind": kind}) if axes else None

    def mean(self, x: View, dim: Any, keepdim: bool = False) -> Operation | None:
        return self._reduction(x, dim, keepdim, "mean")

    def sum(self, x: View, dim: Any, keepdim: bool = False) -> Operation | None:
        return self._reduction(x, dim, keepdim, "sum")

    def var(self, x: View, dim: Any, unbiased: Any = True, keepdim: bool = False, correction: Any = None) -> Any:
        return None if isinstance(dim, bool) else self._reduction(x, dim, keepdim, "other")

    std = var

    def adaptive_avg_pool2d(self, input: View, output_size: Any) -> Operation | None:
        return self.mean(input, (-2, -1), True) if _each(output_size, 2) == (1, 1) else None

    def adaptive_avg_pool1d(self, input: View, output_size: Any) -> Operation | None:
        return self.mean(input, -1, True) if _each(output_size, 1) == (1,) else None

    def _pool(self, x: View, reduction: str, settings: Sequence[Any], ceil_mode: bool) -> Operation | None:
        size, stride, padding, dilation = (_each(value, x.rank - 2) for value in settings)
        if any(isinstance(value, Size) for value in (*size, *stride, *padding, *dilation)):
            return None
        channels, counts = self._guards.fixed(x.shape[1]), []
        for n, k, s, p, d in zip(x.shape[2:], size, stride, padding, dilation, strict=True):
            count = (n + 2 * p - d * (k - 1) - 1 + (s - 1) * ceil_mode) // s + 1
            counts.append(count - (ceil_mode and self._guards.at_most(n + p, (count - 1) * s)))
        geometry = Geometry(channels, channels, size, stride, dilation, padding, padding, groups=max(channels, 2))
        given = {"x": x, "geometry": geometry, "reduction": reduction}
        return Operation("pool", (x.shape[0], channels, *counts), channels_last(x.rank), given)

    def max_pool2d(
        self, input: View, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
        ceil_mode: bool = False, return_indices: bool = False, *, rank: int = 4,
    ) -> Operation | None:  # fmt: skip
        settings = kernel_size, stride or kernel_size, padding, dilation
        return self._pool(input, "maximum", settings, ceil_mode) if input.rank == rank else None

    def max_pool1d(self, *args: Any, **kwargs: Any) -> Operation | None:
        return self.max_pool2d(*args, **kwargs, rank=3)

    def avg_pool2d(
        self, input: View, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False,
        count_include_pad: bool = True, divisor_override: Any = None,
    ) -> Operation | None:  # fmt: skip
        if input.rank != 4 or ceil_mode or divisor_override or (any(_each(padding, 2)) and not count_include_pad):
            return None
        return self._pool(input, "average", (kernel_size, stride or kernel_size, padding, 1), False)
