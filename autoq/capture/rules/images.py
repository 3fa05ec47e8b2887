"""Rules for group norms, pools and interpolation. Their results are channels last, as a convolution's is."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

from torch.nn import functional as F

from autoq.capture.rules.reductions import mean
from autoq.capture.rules.registry import RULES, Context, rule
from autoq.engine.ir.dtypes import FLOAT32
from autoq.engine.ir.image_ops import GroupNorm, NormParameters, Resampling, Sampling, SamplingKind, Window
from autoq.engine.ir.sizes import Guards, Int, Size, product
from autoq.engine.ir.views import View, channels_last, views_in

_INTERPOLATIONS = {
    "nearest": SamplingKind.BY_NEAREST,
    "nearest-exact": SamplingKind.BY_NEAREST_EXACT,
    "linear": SamplingKind.BY_LINEAR,
    "bilinear": SamplingKind.BY_LINEAR,
    "trilinear": SamplingKind.BY_LINEAR,
    "bicubic": SamplingKind.BY_CUBIC,
    "area": SamplingKind.BY_BINS,
}
_EXACT_DENOMINATOR = 1024  # a size times a fraction with at most this one is not rounded in double


def _image(context: Context, x: View, sizes: Sequence[Int]) -> View:
    return View.new(x.dtype, (x.shape[0], context.guards.fixed(x.shape[1]), *sizes), channels_last(x.rank))


@rule(F.group_norm)
def _group_norm(
    context: Context, x: View, num_groups: Int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> View | None:
    guards, parameters = context.guards, NormParameters(eps, weight, bias)
    if x.dtype != FLOAT32 or not isinstance(eps, int | float):
        return None
    if not all(view.dtype == FLOAT32 and guards.match(view.shape, x.shape[1:2]) for view in views_in(parameters)):
        return None
    groups, out = guards.fixed(num_groups), _image(context, x, x.shape[2:])
    guards.at_most(2, product(out.shape) // groups)  # torch refuses a group of one value
    return context.graph.add(GroupNorm(x=x, groups=groups, parameters=parameters, out=out))


@rule(F.instance_norm, is_pure=False)
def _instance_norm(
    context: Context,
    x: View,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return RULES[F.batch_norm].apply(context, x, running_mean, running_var, weight, bias, eps=eps)
    if running_mean or running_var or not context.guards.at_most(2, product(x.shape[2:])):
        return None
    return _group_norm(context, x, x.shape[1], weight, bias, eps)


def _each(value: Any, dims: int) -> tuple[Any, ...]:
    """torch takes one number for all spatial axes, or one for each."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * (dims // len(values))


def _resample(context: Context, x: View, sampling: Sampling, sizes: Sequence[Int]) -> View | None:
    if x.dtype != FLOAT32 or not all(type(size) in (int, Size) for size in sizes):
        return None
    return context.graph.add(Resampling(x=x, sampling=sampling, out=_image(context, x, sizes)))


def _pool(context: Context, dims: int, x: View, given: Window, sampling: Sampling) -> View | None:
    guards = context.guards
    settings = [_each(each, dims) for each in (given.size, given.stride or given.size, given.padding, given.dilation)]
    if not all(type(number) in (int, Size) for each in settings for number in each):
        return None
    size, stride, padding, dilation = (tuple(map(guards.fixed, each)) for each in settings)
    counts = []
    for length, taps, step, pad, gap in zip(x.shape[2:], size, stride, padding, dilation, strict=True):
        span = length + 2 * pad - gap * (taps - 1) - 1
        count = (span + step - 1) // step + 1 if given.ceil_mode else span // step + 1
        if given.ceil_mode and guards.at_most(length + pad, (count - 1) * step):
            count -= 1  # that window would start in the padding
        if dims == 3 and not sampling.takes_maximum:
            guards.at_most(taps, length)  # torch refuses less, whatever the padding
        counts.append(count)
    return _resample(
        context, x, sampling._replace(window=Window(size, stride, padding, dilation, given.ceil_mode)), counts
    )


def _max_pool(
    dims: int,
    context: Context,
    x: View,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> View | None:
    window = Window(kernel_size, stride, padding, dilation, ceil_mode)
    return _pool(context, dims, x, window, Sampling(SamplingKind.BY_WINDOW, takes_maximum=True, fill=-math.inf))


def _average_pool(
    dims: int,
    context: Context,
    x: View,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Any:
    if divisor_override is not None and not (type(divisor_override) is int and divisor_override > 0):
        return None
    is_plain = not (divisor_override or any(_each(padding, dims)))
    if is_plain and _each(kernel_size, dims) == x.shape[2:]:
        return _adaptive_pool(False, dims, context, x, 1)
    sampling = Sampling(SamplingKind.BY_WINDOW, counts_padding=count_include_pad, divisor=divisor_override or 0)
    return _pool(context, dims, x, Window(kernel_size, stride, padding, (1,), ceil_mode), sampling)


def _adaptive_pool(
    takes_maximum: bool, dims: int, context: Context, x: View, output_size: Any, return_indices: bool = False
) -> Any:
    lengths = x.shape[-dims:]
    sizes = [length if size is None else size for size, length in zip(_each(output_size, dims), lengths, strict=True)]
    if not takes_maximum and set(sizes) == {1}:
        return mean(context, x, tuple(range(-dims, 0)), True)
    return _resample(context, x, Sampling(SamplingKind.BY_BINS, takes_maximum=takes_maximum), sizes)


def _in_a_batch(pool: Callable[..., Any], dims: int, context: Context, x: View, /, *args: Any, **kwargs: Any) -> Any:
    """torch's pools also take one image by itself."""
    if x.rank == dims + 2:
        return pool(dims, context, x, *args, **kwargs)
    out = pool(dims, context, x.with_axis(0), *args, **kwargs) if x.rank == dims + 1 else None
    return out.without(0) if isinstance(out, View) else None


_POOLS: Mapping[str, Callable[..., Any]] = {
    "max_pool": _max_pool,
    "avg_pool": _average_pool,
    "adaptive_avg_pool": partial(_adaptive_pool, False),
    "adaptive_max_pool": partial(_adaptive_pool, True),
}
for _name, _apply in _POOLS.items():
    for _dims in 1, 2, 3:
        rule(f"{_name}{_dims}d")(partial(_in_a_batch, _apply, _dims))


def _scaled(guards: Guards, size: Int, factor: float) -> Int:
    """Rounded down, from the product in double."""
    fraction = Fraction(factor)
    if fraction.denominator <= _EXACT_DENOMINATOR:
        return size * fraction.numerator // fraction.denominator
    return math.floor(guards.fixed(size) * factor)


@rule(F.interpolate)
def _interpolate(
    context: Context,
    x: View,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    guards, lengths, dims = context.guards, x.shape[2:], x.rank - 2
    if antialias or mode not in _INTERPOLATIONS or not 1 <= dims <= 3:
        return None
    kind = _INTERPOLATIONS[mode]
    factors: tuple[float, ...] = ()
    if size is None:
        factors = _each(scale_factor, dims)
        if not all(type(factor) in (int, float) for factor in factors):
            return None
        size = [_scaled(guards, length, factor) for length, factor in zip(lengths, factors, strict=True)]
    sizes = _each(size, dims)
    if recompute_scale_factor or kind is SamplingKind.BY_BINS:
        factors = ()
    # Where a size is kept or doubled, some of torch's kernels ignore the factor that was given, and others do not.
    for length, scaled, factor in zip(lengths, sizes, factors, strict=False):
        if any(factor != whole and guards.equal(scaled, whole * length) for whole in (1, 2)):
            return None
    if sizes == lengths:
        return x
    sampling = Sampling(kind, factors=tuple(map(float, factors)), aligns_corners=bool(align_corners))
    return _resample(context, x, sampling, sizes)
