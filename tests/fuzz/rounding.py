"""Tells a wrong value from one that is only rounded differently.

No fixed tolerance can. A last digit that differs may flip an int8 code, which moves a row by a percent, and a
norm or a logarithm can magnify it without bound. Yet `clamp(min=1e-9)` taken for ReLU is wrong by only 1e-9.

So the tolerance is measured, for each element, by Monte Carlo arithmetic: the unfused model runs again and again with
each operation's result moved at random by some tens of rounding errors. A code that real rounding can flip then flips
in about every other run, and widens the tolerance of just the elements that it reaches. All others stay tight.
"""

import math
import re
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import autoq

NOISE = 5e-6  # relative: forty times float32's epsilon
_BF16_NOISE = 2.0**-7
_CODE = 1 / 64  # of a tensor's largest value: a step of 7-bit codes that cover both its signs
_MARGIN = 4  # times the furthest that any noisy run moved an element
# Most codes that can flip do so in every other run. But a symmetric range puts each row's largest value halfway between
# two codes, where it flips seldom, and the engine's chain of such flips takes many runs to meet.
_INDEPENDENT_RUNS = 400
# In the runs after those, equal values get equal errors, as they really do. All pixels of a blank image flip together.
_MOST_RUNS = 600
_UNDERFLOW = 1e-33  # a difference below this is let pass
_SATURATING_ERROR = 1e-6  # absolute
_GELU_BIAS = 2e-5  # the engine's GELU is off by about this share near 0
_LEAST_WEIGHT = 1e-17  # the engine's attention takes weights below 2**-60 for zero
_LARGEST_MOVED = 1e38  # beyond this, noise would turn a mask's finfo.min into infinity

# These only move or select values, so they get no noise.
_EXACT = re.compile(
    r"get(item)?|setitem|clone|contiguous|copy|to|float|type(_as)?|reshape(_as)?|flatten|cat|stack|pad|where|.*fill"
    r"|clamp.*|clip|relu6?|hardtanh|neg|abs|a?max.*|a?min.*|(new_)?(zero|one|full|empty).*|tensor|embedding|flip|roll"
)
# A sum is off by a share of its terms, not of itself, so these have their operands moved too.
_SUMS = re.compile(r".*(linear|conv|matmul|bmm|sum|mean|var|std|norm|avg_pool|attention|lerp|addcmul|interpolate).*")
# These are computed as a difference from 1, in torch or in the engine, and so are off by a share of 1.
_SATURATING = re.compile("erf|gelu|hardswish|hardsigmoid|elu|sin|cos|log_softmax")
_ARITHMETIC = re.compile("[ri]?(add|sub|mul)")


def _is_float(value):
    return type(value) in (Tensor, torch.nn.Parameter) and value.dtype is torch.float32


def _largest(x):
    return float(x.abs().nan_to_num(0, 0).max())


def _floor(name, args):
    """A result that is smaller than this is still off by a share of this."""
    if _SATURATING.fullmatch(name):
        return _SATURATING_ERROR / NOISE
    if name == "softmax":
        return _LEAST_WEIGHT / NOISE
    if name == "scaled_dot_product_attention" and len(args) > 2 and args[2].numel():
        return _LEAST_WEIGHT / NOISE * _largest(args[2])
    return 0.0


class _Noise(TorchFunctionMode):
    def __init__(self, seed, coarse):
        super().__init__()
        self.coarse = coarse
        self.moves_equals_alike = seed >= _INDEPENDENT_RUNS
        self.generator = torch.Generator().manual_seed(seed)

    def _error(self, x, floor=0.0, share=NOISE):
        size = x.abs()
        size = size.masked_fill_(~(size < _LARGEST_MOVED), 0).add_(floor)
        shares = torch.empty_like(size).uniform_(-share, share, generator=self.generator)
        if self.moves_equals_alike:
            shares = shares.flatten()[x.unique(return_inverse=True)[1]]
        return shares.mul_(size)

    def _moved(self, x, floor=0.0):
        """A clone keeps the strides even of axes of size 1, by which torch picks its kernels and can refuse a pool."""
        error = self._error(x, _largest(x), _CODE) if self.coarse and x.numel() else self._error(x, floor)
        return x.clone().add_(error)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        full_name, kwargs = function.__name__, kwargs or {}
        name = full_name.strip("_")
        if _EXACT.fullmatch(name):
            return function(*args, **kwargs)
        if _SUMS.fullmatch(name):
            args = [*(self._moved(x) if _is_float(x) else x for x in args[:3]), *args[3:]]
        result = function(*args, **kwargs)
        if not _is_float(result):
            return result
        if name == "erf":  # in a GELU that the engine takes over, its error is alike in all values and so adds up
            result.add_(result.sign() * self._error(torch.ones(()), share=_GELU_BIAS))
        writes = full_name == f"{name}_" or name in ("iadd", "isub", "imul", "itruediv") or kwargs.get("inplace")
        memory = result.untyped_storage().data_ptr()
        is_view = not writes and any(_is_float(x) and x.untyped_storage().data_ptr() == memory for x in args)
        # Masks and positions are exact, and `(1 - mask) * finfo.min` relies on it.
        if is_view or (_ARITHMETIC.fullmatch(name) and result.equal(result.round().clamp(-1e4, 1e4))):
            return result
        return result.add_(self._error(result, _floor(name, args)))

    def _by_either_kernel(self, layer, x, output):
        """With an odd number of channels last, torch's bf16 convolution spreads NaN and infinity to the next pixel.

        A program may give it that layout where the module does not.
        """
        if x.isfinite().all() or torch.rand((), generator=self.generator) < 0.5:
            return output
        channels = -1 - layer.geometry.dims
        return output.copy_(layer.forward(x.movedim(channels, -1).contiguous().movedim(-1, channels)))

    def after_layer(self, layer, args, output):
        """An int8 layer's arithmetic is out of torch's sight. Its bias may cancel most of its sum."""
        with torch._C.DisableTorchFunction():
            bias = float(layer.offset.abs().max()) if getattr(layer, "offset", None) is not None else 0.0
            if layer.choice.mode == "bf16":
                output = self._by_either_kernel(layer, args[0], output)
                return output + self._error(output, bias + float(output.abs().nanmedian()), _BF16_NOISE)
            return self._moved(output, bias)


@contextmanager
def noisy(model, seed, coarse=False):
    """Within this, the unfused `model` rounds badly.

    `coarse` is for `int8_residuals` and `int8_attention`, which round to codes where the unfused model does not.
    """
    noise = _Noise(seed, coarse)
    with ExitStack() as stack:
        for name, choice in autoq.plan_of(model).items():
            if choice.mode in ("static", "dynamic", "bf16"):
                stack.enter_context(model.get_submodule(name).register_forward_hook(noise.after_layer))
        with noise, torch.no_grad():
            yield


def _distance(a, b):
    """Zero between equal infinities and between NaNs, and infinite from either of those to anything else."""
    a, b = a.detach().double(), b.detach().double()
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


class Differences:
    """The elements of `found` that differ from `expected`, less those where torch's own answer is as uncertain.

    Both are lists of tensors of like shapes.
    """

    def __init__(self, found, expected):
        self._found, self._expected = found, expected
        self._left = {}  # each output's distances, with zero for those that are explained
        for place, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            if not ours.equal(theirs):
                distance = _distance(ours, theirs)
                slack = NOISE * theirs.detach().double().abs().nan_to_num(0, 0) + _UNDERFLOW
                if (distance > slack).any():
                    self._left[place] = distance.masked_fill(distance <= slack, 0)

    def __bool__(self):
        return bool(self._left)

    def are_finite(self):
        return all(distance.isfinite().all() for distance in self._left.values())

    def allow(self, other):
        """`other` is `expected`, computed by torch in another way that is as right.

        An element may be off by a few times as much as those two differ. If they share no digit, as in 0 / 0 where
        rounding left a little of each 0, it may also be NaN or infinite. If just one of them is, it may be anything.
        """
        for place, distance in list(self._left.items()):
            if other[place].shape == distance.shape:
                doubt = _distance(other[place], self._expected[place])
                has_no_digit = doubt > self._expected[place].double().abs()
                distance.masked_fill_(
                    (distance <= _MARGIN * doubt) | (has_no_digit & ~self._found[place].isfinite()), 0
                )
            if not distance.any():
                del self._left[place]

    def allow_rounding(self, rerun):
        """`rerun(seed)` computes `expected` again, within `noisy`."""
        for seed in range(_MOST_RUNS):
            if self:
                self.allow(rerun(seed))

    def first(self):
        """Describes an element that is left, if there is one."""
        for place, distance in self._left.items():
            index = tuple(int(i) for i in torch.unravel_index(distance.argmax(), distance.shape))
            ours, theirs = self._found[place][index].item(), self._expected[place][index].item()
            return (
                f"output {place} differs in {int(distance.count_nonzero())} of {distance.numel()} values: "
                f"at {list(index)} it is {ours:.7g}, not {theirs:.7g}"
            )
        return None


def first_difference(found, expected, rerun):
    """Describes an element of `found` that rounding does not explain, if there is one."""
    differences = Differences(found, expected)
    differences.allow_rounding(rerun)
    return differences.first()
