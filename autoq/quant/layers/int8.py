"""A linear layer or convolution on an integer kernel: eager, compiled or exported."""

import itertools
import weakref
from typing import Any, cast

import torch
from torch import Tensor, nn

from autoq.quant.choice import Choice, input_qmax
from autoq.quant.geometry import Geometry
from autoq.quant.kernels import KERNELS, candidates
from autoq.quant.kernels.base import NO_EPILOGUE, Epilogue, Kernel
from autoq.quant.layers.base import is_capturing
from autoq.quant.layers.linear import WeightOnlyLinear, fold
from autoq.quant.quantizer import QuantizedTensor, Quantizer


class Mailbox:
    """Carries an input's codes from the first layer that reads it to another that would encode it the same way."""

    def __init__(self) -> None:
        self.letter: tuple[Tensor, int, QuantizedTensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Mailbox, ()


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


# A torch operator takes only tensors and numbers, so a compiled graph names its layer by a number.
_BY_HANDLE: "weakref.WeakValueDictionary[int, Int8Linear]" = weakref.WeakValueDictionary()
_HANDLES = itertools.count()


class Int8Linear(WeightOnlyLinear):
    factor: Tensor | None
    input_scale: Tensor | None
    input_zero: Tensor | None

    def __init__(self, geometry: Geometry, choice: Choice, kernel: str, dtype: torch.dtype) -> None:
        super().__init__(geometry, choice, kernel, dtype)
        static, smooth = choice.mode == "static", choice.smooth is not None
        self.register_buffer("factor", torch.empty(geometry.inputs, dtype=torch.float32) if smooth else None)
        self.register_buffer("input_scale", torch.empty(1, dtype=torch.float32) if static else None)
        self.register_buffer("input_zero", torch.empty(1, dtype=torch.int32) if static else None)
        self.inbox = Mailbox()
        self.outboxes: list[Mailbox] = []
        self._register()

    def _register(self) -> None:
        self.handle = next(_HANDLES)
        _BY_HANDLE[self.handle] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.kernel not in (*candidates(self.geometry), "portable"):  # unpickled on another CPU
            self.kernel = candidates(self.geometry)[0]
        self._register()

    def _quantizer(self) -> Quantizer:
        c = self.choice
        per_token = bool(c.per_token) and not self.geometry.dims
        return Quantizer(input_qmax(c), bool(c.symmetric), per_token, self.factor, self.input_scale, self.input_zero)

    @property
    def quantizer(self) -> Quantizer:
        if "quantizer" not in self.derived:
            self.derived["quantizer"] = self._quantizer()
        return self.derived["quantizer"]

    def float_weight(self) -> Tensor:
        weight, g = super().float_weight(), self.geometry
        if self.factor is None:
            return weight
        return (g.by_group(weight) * self.factor.reshape(g.groups, 1, -1, 1)).reshape(weight.shape)

    def forward(self, input: Tensor) -> Tensor:
        if is_capturing() or self.geometry.size or type(input) is not Tensor:
            return super().forward(input)
        # Each multiply leaves the caches cold, so the usual call takes as few steps through Python as it can.
        with torch._C.DisableTorchFunction():
            y = self._eager(input)
            return y if input.dtype is torch.float32 else y.to(input.dtype)

    def multiply(self, x: Tensor) -> Tensor:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            return self._traceable(x)
        if torch.compiler.is_compiling():
            return _compiled(x.detach(), self.handle)
        return self._eager(x)

    def _eager(self, x: Tensor) -> Tensor:
        g = self.geometry
        if not x.numel():
            return g.apply(x.float(), torch.zeros(g.weight_shape, dtype=torch.float32))
        if not g.size:
            return cast(Tensor, self.run(self.encode(x)))
        # A convolution's windows overlap, so its "token" is a whole image or clip.
        ys: list[Any] = [self.run(self.encode(part)) for part in (x.split(1) if self.choice.per_token else (x,))]
        return (ys[0] if len(ys) == 1 else torch.cat(ys)).movedim(-1, 1)

    def encode(self, x: Tensor) -> QuantizedTensor:
        letter, self.inbox.letter = self.inbox.letter, None
        if letter is not None and letter[0] is x and letter[1] == _version(x):
            return letter[2]
        g = self.geometry
        if not x.is_cpu or x.shape[1 if g.size else -1] != g.inputs:
            raise RuntimeError(
                f"expected {g.inputs} input channels on the CPU, got shape {list(x.shape)} on {x.device}"
            )
        codes = self.quantizer(x.movedim(1, -1) if g.size else x)
        for box in self.outboxes:
            box.letter = x, _version(x), codes
        return codes

    def ready(self, norm: nn.Module | None) -> tuple[Kernel, Any, Tensor, Tensor]:
        """The kernel and its packed weight, then the scale and bias with `norm` folded in."""
        ready = self.derived.get(norm)
        if ready is None:
            scale, bias, qmax = self.scale, self.offset, input_qmax(self.choice)
            if norm is not None:
                gain, bias = fold(norm, bias)
                scale = scale * gain
            packs = self.derived.setdefault("packs", {})
            if (self.kernel, qmax) not in packs:
                packs[self.kernel, qmax] = KERNELS[self.kernel].pack(self.qweight, self.geometry, qmax)
            ready = self.derived[norm] = KERNELS[self.kernel], packs[self.kernel, qmax], scale, bias
        return ready

    def run(
        self, x: QuantizedTensor, norm: nn.Module | None = None, epilogue: Epilogue = NO_EPILOGUE
    ) -> Tensor | QuantizedTensor:
        kernel, packed, scale, bias = self.ready(norm)
        return kernel.run(packed, x, scale, bias, epilogue)

    def _traceable(self, x: Tensor) -> Tensor:
        """The same sums from standard operators, so that an exported model needs no autoq."""
        g, quantizer = self.geometry, self._quantizer()
        if g.dims and self.choice.per_token:
            x = x.movedim(1, -1) * (1 if self.factor is None else self.factor)
            codes = Quantizer(quantizer.qmax, quantizer.symmetric, True).portable(x.flatten(1))
            centred = (codes.values.double() - codes.zero[:, None]).reshape(x.shape).movedim(-1, 1)
            sums = g.apply(centred, self.qweight.double()).float().movedim(1, -1)
            return (sums * self.scale * codes.scale.reshape(-1, *[1] * (g.dims + 1)) + self.offset).movedim(-1, 1)
        kernel = KERNELS["int_mm" if "int_mm" in candidates(g) else "portable"]
        codes = quantizer.portable(x.movedim(1, -1) if g.dims else x)
        y: Any = kernel.run(kernel.pack(self.qweight, g, quantizer.qmax), codes, self.scale, self.offset)
        return y.movedim(-1, 1) if g.dims else y


@torch.library.custom_op("autoq::int8_product", mutates_args=())
def _compiled(x: Tensor, handle: int) -> Tensor:
    layer = _BY_HANDLE[handle]
    y = layer._eager(x)
    # A compiled graph reuses buffers without marking them as changed, so codes must not outlive this call.
    for box in layer.outboxes:
        box.letter = None
    return y


@_compiled.register_fake
def _(x: Tensor, handle: int) -> Tensor:
    g = _BY_HANDLE[handle].geometry
    y = x.new_empty(g.output_shape((x.movedim(1, -1) if g.dims else x).shape), dtype=torch.float32)
    return y.movedim(-1, 1) if g.dims else y
