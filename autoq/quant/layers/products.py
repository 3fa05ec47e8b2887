"""The modules that stand in for linear layers and convolutions."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from autoq.quant.choice import SKIP, Choice, input_top
from autoq.quant.codes import Codes, Encoder, decode_weight
from autoq.quant.geometry import Geometry
from autoq.quant.kernels import KERNELS, candidates
from autoq.quant.kernels.base import NO_TAIL, Tail
from autoq.quant.layers.base import LazyWeight, QuantLayer, is_capturing


def fold(norm: Any, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A batch norm as a gain on each output of the layer before it, and that layer's new bias."""
    gain = (norm.running_var.float() + norm.eps).rsqrt() * (norm.weight.float() if norm.affine else 1)
    return gain.detach(), (
        (bias - norm.running_mean.float()) * gain + (norm.bias.float() if norm.affine else 0)
    ).detach()


class Product(QuantLayer):
    """Handles shapes, layouts and padding. Subclasses multiply."""

    offset: Tensor  # the bias, with its correction

    def __init__(self, geometry: Geometry, choice: Choice, kernel: str, dtype: torch.dtype) -> None:
        super().__init__(choice, kernel, dtype)
        self.geometry = geometry
        self.has_bias = True
        self.transposed = False  # the float layer kept its weight as [inputs, outputs]
        self.channels_last = False  # the model is known to accept outputs in that layout
        self.register_buffer("offset", torch.empty(geometry.outputs, dtype=torch.float32))

    def float_weight(self) -> Tensor:
        raise NotImplementedError

    def multiply(self, x: Tensor) -> Tensor:
        return self.geometry.apply(x.float(), self.float_weight(), self.offset)

    def _presented(self) -> Tensor:
        weight = self.float_weight().to(self.float_dtype)
        return weight.t().contiguous() if self.transposed else weight

    @property
    def weight(self) -> Tensor:
        if is_capturing():
            return self._presented()
        return LazyWeight(
            self.geometry.weight_shape[:: -1 if self.transposed else 1], self.float_dtype, self._presented
        )

    @property
    def bias(self) -> Tensor | None:
        return self.offset.to(self.float_dtype) if self.has_bias else None

    def forward(self, input: Tensor) -> Tensor:
        g = self.geometry
        if not g.dims:
            return self.multiply(input).to(input.dtype)
        x = input if input.dim() == g.dims + 2 else input[None]
        y = self.multiply(x if g.pads_plainly else g.pad(x)).to(input.dtype)
        y = y if self.channels_last else y.contiguous()
        return y if x is input else y[0]

    def extra_repr(self) -> str:
        return f"{'x'.join(map(str, self.geometry.weight_shape))}, {super().extra_repr()}"


class WeightOnlyProduct(Product):
    qweight: Tensor
    scale: Tensor

    def __init__(self, geometry: Geometry, choice: Choice, kernel: str, dtype: torch.dtype) -> None:
        super().__init__(geometry, choice, kernel, dtype)
        self.register_buffer("qweight", torch.empty(geometry.weight_shape, dtype=torch.int8))
        self.register_buffer("scale", torch.empty(geometry.outputs, dtype=torch.float32))

    def float_weight(self) -> Tensor:
        return decode_weight(self.qweight, self.scale)


class Bf16Product(Product):
    hweight: Tensor

    def __init__(self, geometry: Geometry, choice: Choice, kernel: str, dtype: torch.dtype) -> None:
        super().__init__(geometry, choice, kernel, dtype)
        self.register_buffer("hweight", torch.empty(geometry.weight_shape, dtype=torch.bfloat16))

    def float_weight(self) -> Tensor:
        return self.hweight.float()

    def multiply(self, x: Tensor) -> Tensor:
        return self.geometry.apply(x.bfloat16(), self.hweight) + self.offset.reshape(-1, *[1] * self.geometry.dims)


class PackedFloatProduct(Product):
    """A layer left in float, on oneDNN's packed kernel, which on many CPUs beats torch's default."""

    fweight: Tensor

    def __init__(self, geometry: Geometry, dtype: torch.dtype) -> None:
        super().__init__(geometry, SKIP, "onednn_float", dtype)
        self.register_buffer("fweight", torch.empty(geometry.weight_shape, dtype=torch.float32))

    def float_weight(self) -> Tensor:
        return self.fweight

    def multiply(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        if norm is None and (is_capturing() or not x.numel()):
            return super().multiply(x)
        g, ops = self.geometry, torch.ops.mkldnn
        if norm not in self.derived:
            weight, bias = self.fweight, self.offset
            if norm is not None:
                gain, bias = fold(norm, bias)
                weight = weight * gain.reshape(-1, 1, 1, 1)
            if g.dims:
                weight = weight.contiguous(memory_format=torch.channels_last)
                weight = ops._reorder_convolution_weight(weight, g.padding, g.stride, g.dilation, g.groups, x.shape)
            else:
                weight = ops._reorder_linear_weight(weight, x.numel() // g.inputs)
            self.derived[norm] = weight, bias
        x = x.detach().float()
        if not g.dims:
            return ops._linear_pointwise(x, *self.derived[norm], "none", [], "")
        x = x.contiguous(memory_format=torch.channels_last)
        return ops._convolution_pointwise(
            x, *self.derived[norm], g.padding, g.stride, g.dilation, g.groups, "none", [], ""
        )


class Mailbox:
    """Carries an input's codes from the first layer that reads it to another that would encode it the same way."""

    def __init__(self) -> None:
        self.letter: tuple[Tensor, int, Codes] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Mailbox, ()


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


# A torch operator takes only tensors and numbers, so a compiled graph names its layer by a number.
_BY_HANDLE: "weakref.WeakValueDictionary[int, Int8Product]" = weakref.WeakValueDictionary()
_HANDLES = itertools.count()


class Int8Product(WeightOnlyProduct):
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

    def _encoder(self) -> Encoder:
        c = self.choice
        per_token = bool(c.per_token) and not self.geometry.dims
        return Encoder(input_top(c), bool(c.symmetric), per_token, self.factor, self.input_scale, self.input_zero)

    @property
    def encoder(self) -> Encoder:
        if "encoder" not in self.derived:
            self.derived["encoder"] = self._encoder()
        return self.derived["encoder"]

    def float_weight(self) -> Tensor:
        weight, g = super().float_weight(), self.geometry
        if self.factor is None:
            return weight
        return (g.by_group(weight) * self.factor.reshape(g.groups, 1, -1, 1)).reshape(weight.shape)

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
        # A convolution's windows overlap, so its "token" is a whole image or clip.
        parts = x.split(1) if g.dims and self.choice.per_token else (x,)
        ys: list[Any] = [self.run(self.encode(part)) for part in parts]
        y = ys[0] if len(ys) == 1 else torch.cat(ys)
        return y.movedim(-1, 1) if g.dims else y

    def encode(self, x: Tensor) -> Codes:
        letter, self.inbox.letter = self.inbox.letter, None
        if letter is not None and letter[0] is x and letter[1] == _version(x):
            return letter[2]
        g = self.geometry
        if not x.is_cpu or x.shape[1 if g.dims else -1] != g.inputs:
            raise RuntimeError(
                f"expected {g.inputs} input channels on the CPU, got shape {list(x.shape)} on {x.device}"
            )
        codes = self.encoder(x.detach().movedim(1, -1) if g.dims else x.detach())
        for box in self.outboxes:
            box.letter = x, _version(x), codes
        return codes

    def run(self, x: Codes, norm: nn.Module | None = None, tail: Tail = NO_TAIL) -> Tensor | Codes:
        ready = self.derived.get(norm)
        if ready is None:
            scale, bias, top = self.scale, self.offset, input_top(self.choice)
            if norm is not None:
                gain, bias = fold(norm, bias)
                scale = scale * gain
            packs = self.derived.setdefault("packs", {})
            if (self.kernel, top) not in packs:
                packs[self.kernel, top] = KERNELS[self.kernel].pack(self.qweight, self.geometry, top)
            ready = self.derived[norm] = KERNELS[self.kernel], packs[self.kernel, top], scale, bias
        kernel, packed, scale, bias = ready
        return kernel.run(packed, x, scale, bias, tail)

    def _traceable(self, x: Tensor) -> Tensor:
        """The same sums from standard operators, so that an exported model needs no autoq."""
        g, encoder = self.geometry, self._encoder()
        if g.dims and self.choice.per_token:
            x = x.movedim(1, -1) * (1 if self.factor is None else self.factor)
            codes = Encoder(encoder.top, encoder.symmetric, True).portable(x.flatten(1))
            centred = (codes.values.double() - codes.zero[:, None]).reshape(x.shape).movedim(-1, 1)
            sums = g.apply(centred, self.qweight.double()).float().movedim(1, -1)
            return (sums * self.scale * codes.scale.reshape(-1, *[1] * (g.dims + 1)) + self.offset).movedim(-1, 1)
        kernel = KERNELS["int_mm" if "int_mm" in candidates(g) else "portable"]
        codes = encoder.portable(x.movedim(1, -1) if g.dims else x)
        y: Any = kernel.run(kernel.pack(self.qweight, g, encoder.top), codes, self.scale, self.offset)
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
    if not g.dims:
        return x.new_empty((*x.shape[:-1], g.outputs), dtype=torch.float32)
    size = g.output_size(tuple(n + 2 * p for n, p in zip(x.shape[2:], g.padding, strict=True)))
    return x.new_empty((x.shape[0], *size, g.outputs), dtype=torch.float32).movedim(-1, 1)
