"""A linear layer or convolution on an integer kernel: eager, compiled or exported."""

import itertools
import math
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from autoq import torch_private
from autoq.engine.native.library import NotFinite
from autoq.models.swapped import is_capturing
from autoq.quant.calibration.channels import scales_channels
from autoq.quant.choice import CHANNEL_INPUTS, Choice, input_qmax
from autoq.quant.geometry import Geometry
from autoq.quant.kernels.base import NO_EPILOGUE, Epilogue
from autoq.quant.kernels.quantizer import QuantizedTensor, Quantizer
from autoq.quant.kernels.registry import KERNELS, pick
from autoq.quant.layers.linear import IntWeightLinear, is_differentiated
from autoq.quant.rotation import rotated, rotation_of

# A torch operator takes only tensors and numbers, so a compiled graph names its layer by a number.
_BY_HANDLE: "weakref.WeakValueDictionary[int, Int8Linear]" = weakref.WeakValueDictionary()
_HANDLES = itertools.count()


class Int8Linear(IntWeightLinear):
    """It holds its weight only as its kernel packs it. `qweight` is unpacked for whoever asks, as a state dict does."""

    factor: Tensor | None
    input_scale: Tensor | None
    input_zero: Tensor | None
    rounds_input = True

    def __init__(self, geometry: Geometry, choice: Choice, kernel: str, dtype: torch.dtype) -> None:
        super().__init__(geometry, choice, kernel, dtype)
        static, scaled = choice.mode == "static", scales_channels(choice)
        zeros = geometry.inputs if self.has_channel_zeros else 1
        self.register_buffer("factor", torch.empty(geometry.inputs, dtype=torch.float32) if scaled else None)
        self.register_buffer("input_scale", torch.empty(1, dtype=torch.float32) if static else None)
        self.register_buffer("input_zero", torch.empty(zeros, dtype=torch.int32) if static else None)
        self.packed: Any = None
        self._register()

    def _register(self) -> None:
        self.handle = next(_HANDLES)
        _BY_HANDLE[self.handle] = self

    @torch_private.constant_when_compiled
    def _unpacked(self) -> Tensor:
        if self.packed is None:
            return torch.empty(self.geometry.stored_shape, dtype=self.geometry.stored_dtype)
        return KERNELS[self.kernel].unpack(self.packed)

    @property
    def qweight(self) -> Tensor:
        return self._unpacked()

    @qweight.setter
    def qweight(self, codes: Tensor) -> None:
        self.packed = KERNELS[self.kernel].pack(codes, self.geometry, input_qmax(self.choice))

    def __getstate__(self) -> dict[str, Any]:
        # An array, since multiprocessing sends a tensor as a handle to its memory, which would be freed by then.
        return super().__getstate__() | {"packed": self.qweight.numpy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.kernel = pick(self.geometry, self.kernel)  # this may be another CPU
        self.qweight = torch.as_tensor(self.packed)
        self._register()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}qweight"] = self.qweight

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._buffers["qweight"] = self.qweight
        try:
            super()._load_from_state_dict(*args, **kwargs)
        finally:
            self.qweight = self._buffers.pop("qweight")  # type: ignore[assignment]

    @property
    def has_channel_zeros(self) -> bool:
        return self.choice.per_channel == CHANNEL_INPUTS

    @property
    def rotation(self) -> int:
        return rotation_of(self.choice, self.geometry.inputs)

    @property
    def quantizer(self) -> Quantizer:
        c, held = self.choice, self._buffers
        per_token = bool(c.per_token) and not self.geometry.size
        tensors = held["factor"], held["input_scale"], held["input_zero"]
        return Quantizer(input_qmax(c), bool(c.symmetric), per_token, *tensors, self.rotation)

    def float_weight(self) -> Tensor:
        weight, g = rotated(super().float_weight(), self.rotation), self.geometry
        if self.factor is None:
            return weight
        return (g.by_group(weight) * self.factor.reshape(g.groups, 1, -1, 1)).reshape(weight.shape)

    def input_step(self, x: Tensor) -> Tensor:
        quantizer = self.quantizer
        factor: Any = 1 if self.factor is None else self.factor.reshape(-1, *[1] * self.geometry.dims)
        if self.input_scale is not None:
            return self.input_scale / factor
        magnitudes = rotated(x * factor, self.rotation).abs()
        largest = magnitudes.amax(-1, keepdim=True) if quantizer.per_token else magnitudes.max()
        # Rotating back averages a block's independent errors.
        return 2 * largest / quantizer.qmax / abs(factor) / math.sqrt(self.rotation or 1)

    def forward(self, input: Tensor) -> Tensor:
        if is_capturing() or self.geometry.size or type(input) is not Tensor or is_differentiated(input):
            return super().forward(input)
        # Each multiply leaves the caches cold, so the usual call takes as few steps through Python as it can.
        with torch_private.without_torch_function():
            y = self._eager(input)
            return y if input.dtype is torch.float32 else y.to(input.dtype)

    def multiply(self, x: Tensor) -> Tensor:
        if torch.jit.is_tracing() or torch_private.is_exporting():
            return self._traceable(x)
        if torch.compiler.is_compiling():
            return _compiled(x, self.handle)
        if _is_plain_subclass(x):  # it gets its say on the result, as it does with torch's own layers
            return handle_torch_function(self._multiply_plainly, (x,), x)
        return self._multiply_plainly(x)

    def _multiply_plainly(self, x: Tensor) -> Tensor:
        x = x.as_subclass(Tensor) if _is_plain_subclass(x) else x
        return _StraightThrough.apply(x, self) if is_differentiated(x) else self._eager(x)

    def input_gradient(self, shape: torch.Size, gradient: Tensor) -> Tensor:
        """That of the same layer with no rounding of its input. Rounding's own derivative is zero almost everywhere."""
        weight = self.float_weight()
        if not self.geometry.dims:
            return gradient @ weight.flatten(1)
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            x = torch.zeros(shape, dtype=torch.float32, requires_grad=True)
            return torch.autograd.grad(self.geometry.apply(x, weight), x, gradient, create_graph=is_recorded)[0]

    def _eager(self, x: Tensor) -> Tensor:
        g = self.geometry
        if not x.numel():
            return g.apply(x.float(), torch.zeros(g.weight_shape, dtype=torch.float32))
        if not x.is_cpu or x.shape[1 if g.size else -1] != g.inputs:
            raise RuntimeError(
                f"expected {g.inputs} input channels on the CPU, got shape {list(x.shape)} on {x.device}"
            )
        if g.dims and min(g.output_shape(x.movedim(1, -1).shape)) < 1:
            raise RuntimeError(f"an input of shape {list(x.shape)} is smaller than the kernel, {g.size}")
        try:
            return self._finite(x)
        except NotFinite:
            # Whatever reads such a value is NaN, and the rest is as if it were not there.
            spoilt = ~x.isfinite()
            ones = torch.ones(g.groups, *g.weight_shape[1:], dtype=torch.float32)
            reached = (g.apply(spoilt.float(), ones) > 0).repeat_interleave(g.outputs // g.groups, 1 if g.size else -1)
            return self._finite(x.masked_fill(spoilt, 0)).masked_fill(reached, torch.nan)

    def _finite(self, x: Tensor) -> Any:
        quantizer = self.quantizer
        if not self.geometry.size:
            return self.run(quantizer(x))
        # A convolution's windows overlap, so its "token" is a whole image or clip.
        parts = x.split(1) if self.choice.per_token else (x,)
        ys: list[Any] = [self.run(quantizer(part.movedim(1, -1))) for part in parts]
        return (ys[0] if len(ys) == 1 else torch.cat(ys)).movedim(-1, 1)

    def run(self, x: QuantizedTensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor | QuantizedTensor:
        return KERNELS[self.kernel].run(self.packed, x, self.scale, self.offset, epilogue)

    def _traceable_kernel(self) -> str:
        if not torch.jit.is_tracing():
            picked = pick(self.geometry, "int_mm")
        else:  # the first pick probes oneDNN, which the tracer cannot record. It follows only its own thread.
            with ThreadPoolExecutor(1) as untraced:
                picked = untraced.submit(pick, self.geometry, "int_mm").result()
        return picked if picked == "int_mm" else "portable"

    def _traceable(self, x: Tensor) -> Tensor:
        """The same sums from standard operators, so that an exported model needs no autoq."""
        g, quantizer = self.geometry, self.quantizer
        if g.dims and self.choice.per_token:
            x = x.movedim(1, -1) * (1 if self.factor is None else self.factor)
            codes = replace(quantizer, per_token=True, factor=None).portable(x.flatten(1))
            centred = (codes.values.double() - codes.zero[:, None]).reshape(x.shape).movedim(-1, 1)
            sums = g.apply(centred, self.qweight.double()).float().movedim(1, -1)
            return (sums * self.scale * codes.scale.reshape(-1, *[1] * (g.dims + 1)) + self.offset).movedim(-1, 1)
        kernel = KERNELS[self._traceable_kernel()]
        codes = quantizer.portable(x.movedim(1, -1) if g.dims else x)
        y: Any = kernel.run(kernel.pack(self.qweight, g, quantizer.qmax), codes, self.scale, self.offset)
        return y.movedim(-1, 1) if g.dims else y


def _is_plain_subclass(x: Tensor) -> bool:
    """One that only adds behaviour to a tensor with ordinary memory, as imaging libraries' classes do."""
    kind = type(x)
    return kind not in (Tensor, torch.nn.Parameter) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, layer: Int8Linear) -> Tensor:
        return layer._eager(x).detach()  # autograd would forbid writing into a view, as an in-place ReLU does

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Int8Linear], output: Tensor) -> None:
        context.shape, context.layer = inputs[0].shape, inputs[1]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.input_gradient(context.shape, gradient), None


@torch.library.custom_op("autoq::int8_product", mutates_args=())
def _compiled(x: Tensor, handle: int) -> Tensor:
    return _BY_HANDLE[handle]._eager(x)


@_compiled.register_fake
def _(x: Tensor, handle: int) -> Tensor:
    g = _BY_HANDLE[handle].geometry
    y = x.new_empty(g.output_shape((x.movedim(1, -1) if g.dims else x).shape), dtype=torch.float32)
    return y.movedim(-1, 1) if g.dims else y


@torch.library.custom_op("autoq::int8_gradient", mutates_args=())
def _compiled_gradient(gradient: Tensor, shape: Sequence[int], handle: int) -> Tensor:
    return _BY_HANDLE[handle].input_gradient(torch.Size(shape), gradient).contiguous()


@_compiled_gradient.register_fake
def _(gradient: Tensor, shape: Sequence[int], handle: int) -> Tensor:
    return gradient.new_empty(shape)


def _keep_for_backward(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.shape, ctx.handle = inputs[0].shape, inputs[1]


def _compiled_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    return _compiled_gradient(gradient, ctx.shape, ctx.handle), None


_compiled.register_autograd(_compiled_backward, setup_context=_keep_for_backward)
