"""Checks a program's outputs against those of the module's own code.

They need not be equal. A last digit that differs can change an int8 code, and that the next layer's codes. So an
output that is not close is compared with how far rounding alone moves it, which is found by running the module's own
code with noise of that size.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoq import torch_private
from autoq.capture.calls import Arguments, run_own_code, unfused
from autoq.capture.capture import Capture
from autoq.capture.trees import Tree, built, tensors_by_position
from autoq.capture.twins import twin_of
from autoq.engine.ir.nesting import leaves_in
from autoq.quant.layers.base import QuantLayer

# Relative errors that pass with no noisy run.
_CLOSE_IN_FLOAT = 1e-3
_CLOSE_IN_INT8 = 0.02  # where a layer rounds its input
_CLOSE_IF_LOSSY = 1.0  # `int8_residuals`, `int8_attention` and `int8_cache` may cost accuracy, but not all of it

_DRAWS = 8
_MARGIN = 3  # times the error of a noisy run
_FLOAT_NOISE = 2e-5  # relative. Float32 sums in another order differ by less, up to some thousand terms.
_TAIL_NOISE = 2e-6  # absolute, for the functions below: they flatten out, and their tails have no correct digit
_EXACT_WHOLE = 2**16  # sums of larger whole numbers may be rounded
_LEAST_NORMAL = 2.0**-126  # below this, float32 loses its digits
_VAST = 1e18  # a sum of such squares overflows float32
_SATURATING = frozenset({"gelu", "silu", "sigmoid", "tanh", "erf", "log_softmax"})
_ROUNDING_TO_ONE = frozenset({"softmax", "normalize", "rms_norm", "exp", "cos"})  # their 1 is not exact, as a mask's is
# A sum is off by a share of its terms, however much of them cancels, so these functions have their operands moved too.
_SUMMING = re.compile(r"sum|mean|_*r?matmul_*|b?mm|einsum|linear|conv\dd|.*avg_pool\dd|interpolate")
_CENTRING = re.compile("var|std|(layer|group|instance)_norm")


class Error(NamedTuple):
    mismatches: float  # entries that differ in kind: as NaN, as an infinity, or as an integer
    distance: float = 0.0  # in L2, over the others
    relative: float = 0.0  # that, over the size of the expected output
    largest: float = 0.0  # of the entries that differ


def error_of(found: Tensor, expected: Tensor, limit: float = math.inf) -> Error:
    """Finite entries are first clamped to plus or minus `limit`."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return Error(math.inf, math.inf, math.inf, math.inf)
    if found.is_complex():
        found, expected = torch.view_as_real(found.resolve_conj()), torch.view_as_real(expected.resolve_conj())
    differs = found != expected
    if not found.is_floating_point() or not differs.any():
        return Error(int(differs.sum()))
    mismatches = 0
    if not (finite := found.isfinite() & expected.isfinite()).all():
        mismatches = int((differs & ~finite & ~(found.isnan() & expected.isnan())).sum())
        found, expected = found.where(finite, 0), expected.where(finite, 0)
    if limit < torch.finfo(found.dtype).max:
        found, expected = found.clamp(-limit, limit), expected.clamp(-limit, limit)
    # Huge entries that are equal, such as a mask's, must not make the errors of the rest look small.
    largest = torch.maximum(found.abs(), expected.abs()).mul_(differs).max()
    distance = float(torch.linalg.vector_norm(found - expected, dtype=torch.float64))
    size = float(torch.linalg.vector_norm(expected.clamp(-largest, largest), dtype=torch.float64))
    return Error(mismatches, distance, distance / max(size, math.ulp(0)), float(largest))


class Reference:
    """The module's own code on one call. Its guards hold, so running it again has no effect."""

    def __init__(
        self,
        module: nn.Module,
        layers: Mapping[str, nn.Module],
        capture: Capture,
        arguments: Arguments,
        expected: list[Tensor] | None = None,
    ) -> None:
        """`expected` is what that code gave, in a capture."""
        self._module, self._layers, self._capture, self._arguments = module, layers, capture, arguments
        self._expected = self._run(module) if expected is None else expected

    def accepts(self, outputs: Sequence[Tensor], is_lossy: bool = False) -> bool:
        """Whether each of a program's outputs is right by itself."""
        found = tensors_by_position(self._capture.result, outputs)
        if len(found) != len(self._expected):
            return False
        rounds = any(isinstance(layer, QuantLayer) and layer.rounds_input for layer in self._layers.values())
        close = _CLOSE_IF_LOSSY if is_lossy else _CLOSE_IN_INT8 if rounds else _CLOSE_IN_FLOAT
        with torch.no_grad():
            errors = list(map(error_of, found, self._expected))
        # Integers that a lossy program picks, as by argmax, may all differ.
        judged = [place for place, x in enumerate(found) if x.is_floating_point() or not is_lossy]
        mismatching = {place for place in judged if errors[place].mismatches}
        far = {place for place in judged if errors[place].relative > close and errors[place].largest >= _LEAST_NORMAL}
        draws = self._noisy_runs()
        while (mismatching or far) and (draw := next(draws, None)):
            for place in mismatching | far:
                # Noise in entries that are far larger than all the wrong ones explains nothing.
                noise = error_of(*draw[place], limit=2 * errors[place].largest)
                if errors[place].mismatches <= _MARGIN * noise.mismatches:
                    mismatching.discard(place)
                if errors[place].distance <= _MARGIN * noise.distance:
                    far.discard(place)
        return not (mismatching or far)

    def leaves_the_range(self) -> bool:
        """Whether the module's own code meets NaN, infinity or a number whose square overflows.

        What follows from those depends on the order of sums and on torch's kernel, so it tells nothing of a program.
        """
        watch = _RangeWatch()
        with torch.inference_mode(False):
            twin, _ = twin_of(self._module, self._layers, watch.call_layer)
        with watch:
            self._run(twin)
        return watch.is_out_of_range

    def _run(self, module: nn.Module) -> list[Tensor]:
        args, kwargs = passed = built(self._arguments.spec, self._arguments.tensors, {})
        with unfused():
            output = run_own_code(module, args, kwargs)
        result = Tree((output, passed) if self._capture.changes_arguments else (output,))
        return tensors_by_position(result.spec, [tensor.detach() for tensor in result.tensors])

    def _noisy_runs(self) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """For each of some runs, each output with noise and without. Runs are made only as they are needed."""
        noise = _Noise(seed=0)
        with torch.inference_mode(False):
            twin, _ = twin_of(self._module, self._layers, noise.call_layer)
        quiet = self._run(twin)  # the twin's own, so that a twin that differs from the module excuses nothing
        if len(quiet) != len(self._expected):
            return
        for _ in range(_DRAWS):
            with noise:
                noisy = self._run(twin)
            if [x.shape for x in noisy] == [x.shape for x in quiet]:  # or the noise made it branch
                yield list(zip(noisy, quiet, strict=True))


class _RangeWatch(TorchFunctionMode):
    """Masks are vast and negative on purpose, so such a number counts only in what a layer is given."""

    is_out_of_range = False

    def _note(self, values: Any, either_sign: bool = False) -> None:
        for x in filter(_is_float, leaves_in(values, Tensor)):
            largest = float((x.abs() if either_sign else x).detach().max())
            if math.isnan(largest) or largest >= _VAST:
                self.is_out_of_range = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note(args)
        self._note(result := func(*args, **(kwargs or {})))
        return result

    def call_layer(self, name: str, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with torch_private.without_torch_function():
            result = layer.forward(*args, **kwargs)
            self._note((args, kwargs, result), either_sign=True)
        return result


class _Noise(TorchFunctionMode):
    """Moves each float result by its rounding error, and each layer's input by as much as the layer rounds it."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(seed)
        self._is_entered = False  # outside its `with` block, layers get their inputs as they are

    def __enter__(self) -> "_Noise":
        self._is_entered = True
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._is_entered = False
        super().__exit__(*error)

    def _draw(self, x: Tensor) -> Tensor:
        return torch.rand(x.shape, generator=self._random).mul_(2).sub_(1).to(x.dtype)

    def _rounding(self, x: Tensor, absolute: float = 0.0, keeps_whole: bool = True) -> Tensor:
        """A mask's fill is exact, and so as a rule are small whole numbers."""
        is_rounded = x.abs() < _VAST
        if keeps_whole:
            is_rounded &= (x != x.round()) | (x.abs() > _EXACT_WHOLE)
        relative = torch.where(is_rounded, x.abs() * max(_FLOAT_NOISE, torch.finfo(x.dtype).eps), 0)
        return self._draw(x) * (relative + absolute)

    def _term(self, x: Tensor, name: str) -> Tensor:
        """Whole numbers are rounded once they are weighted. That matters only where they cancel, as no mask's do."""
        can_cancel = _CENTRING.fullmatch(name) or (x < 0).any()
        return x + self._rounding(x.detach(), keeps_whole=not can_cancel)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if _SUMMING.fullmatch(name) or _CENTRING.fullmatch(name):
            args = [self._term(x, name) if _is_float(x) else x for x in args]
        result = func(*args, **(kwargs or {}))
        if _is_float(result) and name != "__get__" and not _shares_memory(result, [*args, *(kwargs or {}).values()]):
            with torch.no_grad():
                absolute = _TAIL_NOISE if name in _SATURATING else 0.0
                result += self._rounding(result, absolute, keeps_whole=name not in _ROUNDING_TO_ONE)
        return result

    def call_layer(self, name: str, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        def moved(x: Any) -> Any:
            if not (self._is_entered and _is_float(x)):
                return x
            if isinstance(layer, QuantLayer) and layer.rounds_input:
                return x + self._draw(x) * layer.input_step(x.detach().nan_to_num(0, 0, 0)).to(x.dtype)
            return x + self._rounding(x.detach())

        with torch_private.without_torch_function():
            return layer.forward(*map(moved, args), **{key: moved(value) for key, value in kwargs.items()})


def _is_float(value: Any) -> bool:
    return type(value) is Tensor and value.is_floating_point() and value.numel() > 0


def _shares_memory(result: Tensor, arguments: list[Any]) -> bool:
    memory = result.untyped_storage().data_ptr()
    others = [x for x in arguments if type(x) in (Tensor, nn.Parameter)]
    return torch_private.is_view(result) or any(x.untyped_storage().data_ptr() == memory for x in others)
