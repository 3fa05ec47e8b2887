"""Writes layers as standard ONNX operators, in the patterns that runtimes turn into integer kernels."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from autoq.quant import nibbles
from autoq.quant.choice import input_qmax
from autoq.quant.geometry import Geometry
from autoq.quant.layers.embedding import QuantEmbedding
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.layers.linear import Bf16Linear, IntWeightLinear
from autoq.runtimes.onnx.graph import Site
from autoq.runtimes.onnx.model import BAD_INDEX

MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators
_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class Grid(NamedTuple):
    """A static quantization."""

    scale: float
    zero: int
    qmax: int = 255
    signed: bool = False


def grid_of(layer: Int8Linear) -> Grid:
    assert layer.input_scale is not None and layer.input_zero is not None
    return Grid(layer.input_scale.item(), int(layer.input_zero), input_qmax(layer.choice))


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()


class Writer:
    def __init__(self, integer_bias: bool, unsigned_full_range: bool) -> None:
        self.integer_bias, self.unsigned_full_range = integer_bias, unsigned_full_range
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.grids: dict[str, Grid] = {}  # of the float tensors that hold only a grid's values
        self._known: dict[Hashable, Any] = {}

    def constant(self, value: Any, dtype: Any = np.float32, key: Hashable = None) -> str:
        """Constants with the same `key` are stored once."""
        if key is None or key not in self._known:
            self.constants.append(
                numpy_helper.from_array(np.asarray(value, dtype), f"autoq_constant_{len(self.constants)}")
            )
            self._known[key] = self.constants[-1].name
        return self._known[key]

    def op(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = f"autoq_{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output or name], name, **attributes))
        return output or name

    def on_grid(self, x: str, grid: Grid, output: str | None = None) -> str:
        """Quantizes and dequantizes, once for all who ask."""
        if output is None and self.grids.get(x) == grid:
            return x
        if output or (x, grid) not in self._known:
            scale, zero = self.constant(grid.scale), self.constant(grid.zero, np.int8 if grid.signed else np.uint8)
            source = x
            if grid.qmax < (127 if grid.signed else 255):
                low, high = (
                    self.constant((code - grid.zero) * grid.scale) for code in (-grid.qmax * grid.signed, grid.qmax)
                )
                source = self.op("Clip", x, low, high)
            codes = self.op("QuantizeLinear", source, scale, zero)
            self._known[x, grid] = self.op("DequantizeLinear", codes, scale, zero, output=output)
            self.grids[self._known[x, grid]] = grid
        return self._known[x, grid]

    def checked_index(self, index: str, rows: int, lowest: int = 0) -> str:
        """The same index, by way of a node that fails if it is outside the table.

        ONNX counts a negative index from the end, and past the end OpenVINO gives zeros. torch refuses both.
        """
        index = self.op("Cast", index, to=onnx.TensorProto.INT64)
        inside = self.op("Clip", index, self.constant(lowest, np.int64), self.constant(rows - 1, np.int64))
        outside = self.op("Cast", self.op("Not", self.op("Equal", index, inside)), to=onnx.TensorProto.INT64)
        size = self.op("Add", self.op("ReduceSum", outside, keepdims=0), self.constant(1, np.int64))
        places = self.op("Range", self.constant(0, np.int64), size, self.constant(1, np.int64))
        zero = self.op("Reshape", places, self.constant([], np.int64))  # a scalar takes exactly one value
        self.nodes[-1].name = f"{BAD_INDEX} of {rows} rows ({self.nodes[-1].name})"
        return self.op("Add", index, zero)

    def layer(self, site: Site, source: Any, built: nn.Module) -> None:
        """`source` is the float layer, and `built` what the torch runtime would run."""
        if isinstance(source, nn.Embedding):
            site = replace(site, input=self.checked_index(site.input, len(source.weight)))
        if isinstance(built, QuantEmbedding):
            codes, scale, offset = (
                self.op("Gather", self.constant(_array(t), None, (t.data_ptr(), place)), site.input)
                for place, t in enumerate(filter(torch.is_tensor, (built.qweight, built.scale, built.offset)))
            )
            scaled = self.op("Mul", self.op("Cast", codes, to=onnx.TensorProto.FLOAT), scale)
            self.op("Add", scaled, offset, output=site.output)
        elif isinstance(source, nn.Embedding):
            self.op("Gather", self._float_weight(source.weight), site.input, output=site.output)
        elif isinstance(source, nn.Linear):
            self._linear(site, source, built)
        else:
            self._convolution(site, source, built)

    def _float_weight(self, weight: Tensor) -> str:
        return self.constant(_array(weight), key=(weight.data_ptr(), weight.shape, weight.stride()))

    def _int8_weight(self, codes: np.ndarray, scale: np.ndarray, axis: int, built: nn.Module, key: Hashable) -> str:
        # ONNX Runtime's uint8 by uint8 kernels never saturate.
        unsigned = self.unsigned_full_range and isinstance(built, Int8Linear) and not built.choice.reduce_range
        dtype, zero = (np.uint8, 128) if unsigned else (np.int8, 0)
        stored = self.constant(codes.view(np.uint8) ^ 128 if unsigned else codes, dtype, key)
        zeros = self.constant(np.full(len(scale), zero), dtype)
        return self.op("DequantizeLinear", stored, self.constant(scale), zeros, axis=axis)

    def _smoothed(self, x: str, built: Int8Linear, rank: int = 0) -> str:
        if built.factor is None:
            return x
        factor = _array(built.factor).reshape(-1, *[1] * built.geometry.dims)
        if rank != 2 or self.integer_bias:
            return self.op("Mul", x, self.constant(factor))
        # With AVX-512, OpenVINO gets this product wrong where it fuses it into the quantization of a matrix.
        first = self.constant([0], np.int64)
        return self.op("Squeeze", self.op("Mul", self.op("Unsqueeze", x, first), self.constant(factor)), first)

    def _measured(self, x: str, built: Int8Linear, axes: list[int] | None) -> tuple[str, str, str]:
        """Dynamic codes on a unit grid, with their scale and zero point."""
        qmax, key = input_qmax(built.choice), (x, built.choice.reduce_range is True, built.choice.symmetric, str(axes))
        if key not in self._known:
            over = [self.constant(axes, np.int64)] if axes else []
            tiny, nought = self.constant(1e-30), self.constant(0)
            below = self.op("Max", self.op("Neg", self.op("ReduceMin", x, *over)), nought)
            above = self.op("Max", self.op("ReduceMax", x, *over), nought)
            span = self.op("Max", below, above) if built.choice.symmetric else self.op("Add", below, above)
            scale = self.op("Max", self.op("Mul", span, self.constant((1 + bool(built.choice.symmetric)) / qmax)), tiny)
            zero = (
                self.constant((qmax + 1) // 2)
                if built.choice.symmetric
                else self.op("Round", self.op("Div", below, scale))
            )
            shifted = self.op("Add", self.op("Mul", x, self.op("Reciprocal", scale)), zero)
            self._known[key] = self.on_grid(shifted, Grid(1.0, 0, qmax)), scale, zero
        return self._known[key]

    def _linear(self, site: Site, source: nn.Linear, built: nn.Module) -> None:
        if isinstance(built, IntWeightLinear):
            y, bias = (self._four_bit if built.geometry.weight_group else self._int8_linear)(site, built), built.offset
        else:
            weight, bias = built.float_weight() if isinstance(built, Bf16Linear) else source.weight, source.bias
            self._known[id(weight)] = weight  # its address is a key, so it must stay alive
            # Kept as it lies in memory, so that a weight tied to an embedding is stored once.
            stored = (
                self.op("Transpose", self._float_weight(weight))
                if weight.is_contiguous()
                else self._float_weight(weight.t())
            )
            y = self.op("MatMul", site.input, stored)
        if bias is None:
            self.op("Identity", y, output=site.output)
        elif self.integer_bias and isinstance(built, Int8Linear) and site.rank == 2:
            # ONNX Runtime would fuse an Add into a Gemm, which with a float bias runs in float.
            self.op("Sub", y, self.constant(-_array(bias)), output=site.output)
        else:
            self.op("Add", y, self.constant(_array(bias), key=(site.layer, "bias")), output=site.output)

    def _four_bit(self, site: Site, built: IntWeightLinear) -> str:
        """The same weights. For a dynamic layer, ONNX Runtime quantizes the input itself, a block at a time."""
        g, block = built.geometry, nibbles.BLOCK
        codes, multipliers = map(_array, nibbles.parts(built.qweight, g.inputs))
        steps = (
            multipliers.repeat(g.weight_group // block, 1)[:, : codes.shape[1] // block] * _array(built.scale)[:, None]
        )
        pairs = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(g.outputs, -1, block // 2)
        x = self._smoothed(site.input, built, site.rank) if isinstance(built, Int8Linear) else site.input
        stored = self.constant(pairs, np.uint8, (site.layer, "codes")), self.constant(steps, key=(site.layer, "steps"))
        sizes: dict[str, Any] = {"K": g.inputs, "N": g.outputs, "bits": 4, "block_size": block}
        level = 4 if isinstance(built, Int8Linear) else 1
        return self.op("MatMulNBits", x, *stored, domain=MICROSOFT, accuracy_level=level, **sizes)

    def _int8_linear(self, site: Site, built: IntWeightLinear) -> str:
        codes, scale, choice, key = _array(built.qweight).T, _array(built.scale), built.choice, (site.layer, "codes")
        if not isinstance(built, Int8Linear):
            stored = self.op("Cast", self.constant(codes, np.int8, key), to=onnx.TensorProto.FLOAT)
            return self.op("MatMul", site.input, self.op("Mul", stored, self.constant(scale)))
        x = self._smoothed(site.input, built, site.rank)
        if choice.mode == "static":
            return self.op("MatMul", self.on_grid(x, grid_of(built)), self._int8_weight(codes, scale, 1, built, key))
        plain = choice.reduce_range == "weights" or not (choice.reduce_range or self.unsigned_full_range)
        if plain and not (choice.per_token or choice.symmetric):
            if (x, "dynamic") not in self._known:
                self._known[x, "dynamic"] = names = [f"autoq_dynamic_{len(self.nodes)}_{place}" for place in range(3)]
                self.nodes.append(helper.make_node("DynamicQuantizeLinear", [x], names))
            values, x_scale, zero = self._known[x, "dynamic"]
            zeros = self.constant(np.zeros(len(scale)), np.int8)
            sums = self.op("MatMulInteger", values, self.constant(codes, np.int8, key), zero, zeros)
            return self.op(
                "Mul", self.op("Cast", sums, to=onnx.TensorProto.FLOAT), self.op("Mul", x_scale, self.constant(scale))
            )
        values, x_scale, zero = self._measured(x, built, [-1] if choice.per_token else None)
        raw = self.op("MatMul", values, self._int8_weight(codes, scale, 1, built, key))
        return self.op("Mul", self.op("Sub", raw, self.op("Mul", zero, self.constant(codes.sum(0) * scale))), x_scale)

    def _convolution(self, site: Site, source: Any, built: nn.Module) -> None:
        g, x = Geometry.of(source), site.input
        gain = np.ones(g.outputs, np.float32) if site.gain is None else site.gain
        own = built.offset if isinstance(built, IntWeightLinear) else source.bias
        bias = (0 if own is None else _array(own)) * gain + (0 if site.shift is None else site.shift)
        pads, column = [*g.before, *g.after], (-1, *[1] * (g.dims + 1))
        if g.padding_mode != "zeros":
            widths = self.constant([0, 0, *g.before, 0, 0, *g.after], np.int64)
            x, pads = self.op("Pad", x, widths, mode=_PAD_MODES[g.padding_mode]), [0] * len(pads)
        key = (site.layer, "weight") if site.gain is None else None
        stored_bias = None
        if isinstance(built, IntWeightLinear):
            codes, scale = _array(built.qweight) * np.sign(gain).reshape(column), _array(built.scale) * np.abs(gain)
            if isinstance(built, Int8Linear) and built.choice.mode == "static":
                grid = grid_of(built)
                x = self.on_grid(self._smoothed(x, built), grid)
                # The bias is added in 32 bits, so tiny weights get a coarser scale than they would like.
                coarser = np.maximum(scale, np.maximum(np.abs(bias) / grid.scale / 2**30, 1e-20)).astype(np.float32)
                codes, scale = np.round(codes * (scale / coarser).reshape(column)), coarser
                if self.integer_bias:
                    unit = scale * np.float32(grid.scale)
                    whole, zeros = (
                        self.constant(np.round(bias / unit), np.int32),
                        self.constant(np.zeros(g.outputs), np.int32),
                    )
                    stored_bias = self.op("DequantizeLinear", whole, self.constant(unit), zeros, axis=0)
            elif isinstance(built, Int8Linear):
                axes = list(range(1, g.dims + 2)) if built.choice.per_token else None
                values, x_scale, zero = self._measured(self._smoothed(x, built), built, axes)
                x = self.op("Mul", self.op("Sub", values, zero), x_scale)
            weight = self._int8_weight(codes.astype(np.int8), scale, 0, built, key)
        else:
            floats = built.float_weight() if isinstance(built, Bf16Linear) else source.weight
            weight = self.constant(_array(floats) * gain.reshape(column), key=key)
        self.op(
            "Conv",
            x,
            weight,
            stored_bias or self.constant(bias),
            output=site.output,
            kernel_shape=g.size,
            strides=g.stride,
            dilations=g.dilation,
            pads=pads,
            group=g.groups,
        )
