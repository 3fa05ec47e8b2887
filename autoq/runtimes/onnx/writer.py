"""Writes layers as standard ONNX operators, in the patterns that runtimes turn into integer kernels."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from autoq.quant import low_bit
from autoq.quant.choice import input_qmax
from autoq.quant.geometry import Geometry
from autoq.quant.layers.embedding import QuantEmbedding
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.layers.linear import Bf16Linear, IntWeightLinear
from autoq.quant.rotation import hadamard_matrix
from autoq.runtimes.onnx.graph import Site
from autoq.runtimes.onnx.model import BAD_INDEX

MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators
_MOVES = {"Flatten", "Identity", "MaxPool", "Pad", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class Grid(NamedTuple):
    """A static quantization."""

    scale: float
    zero: int
    qmax: int = 255
    signed: bool = False


class _Operands(NamedTuple):
    """Of a convolution, with any batch norm taken in."""

    x: str
    weight: np.ndarray  # its codes
    scale: np.ndarray
    bias: np.ndarray
    pads: list[int]


def grid_of(layer: Int8Linear) -> Grid:
    assert layer.input_scale is not None and layer.input_zero is not None
    return Grid(layer.input_scale.item(), int(layer.input_zero), input_qmax(layer.choice))


def is_pointwise(g: Geometry) -> bool:
    """Whether a convolution is a matrix product over the channels."""
    return g.groups == 1 and max(g.size) == 1 and not any((*g.before, *g.after))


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

    def _as_float(self, x: str) -> str:
        """The input of a layer whose weights are float.

        ONNX Runtime would quantize those itself, with one scale, if the layer stood between a dequantizing and a
        quantizing. It sees through operators that only move values, but not through a sum of one term.
        """
        makers = {node.output[0]: node for node in self.nodes}
        maker = makers.get(x)
        while maker is not None and maker.op_type in _MOVES:
            maker = makers.get(maker.input[0])
        is_dequantized = maker is not None and maker.op_type == "DequantizeLinear"
        return self.op("Sum", x) if self.integer_bias and is_dequantized else x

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

    def _linear_input(self, site: Site, built: Int8Linear) -> str:
        """Smoothed, and then rotated. ONNX has no fast Hadamard transform, so that is a product in float."""
        x = self._smoothed(site.input, built, site.rank)
        if not (block := built.rotation):
            return x
        inputs, kept_axes = built.geometry.inputs, [0] * (site.rank - 1)
        blocks = self.op("Reshape", x, self.constant([*kept_axes, inputs // block, block], np.int64))
        mixed = self.op("MatMul", blocks, self.constant(_array(hadamard_matrix(block)), key=("hadamard", block)))
        return self.op("Reshape", mixed, self.constant([*kept_axes, inputs], np.int64))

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
            y = self.op("MatMul", self._as_float(site.input), stored)
        if bias is None:
            self.op("Identity", y, output=site.output)
        elif self.integer_bias and isinstance(built, Int8Linear) and site.rank == 2:
            # ONNX Runtime would fuse an Add into a Gemm, which with a float bias runs in float.
            self.op("Sub", y, self.constant(-_array(bias)), output=site.output)
        else:
            self.op("Add", y, self.constant(_array(bias), key=(site.layer, "bias")), output=site.output)

    def _four_bit(self, site: Site, built: IntWeightLinear) -> str:
        """The same weights. For a dynamic layer, ONNX Runtime quantizes the input itself, a block at a time."""
        g, block = built.geometry, low_bit.BLOCK
        codes, multipliers = map(_array, low_bit.parts(built.qweight, g.inputs, g.weight_bits))
        steps = (
            multipliers.repeat(g.weight_group // block, 1)[:, : codes.shape[1] // block] * _array(built.scale)[:, None]
        )
        pairs = (codes[:, ::2] | codes[:, 1::2] << 4).reshape(g.outputs, -1, block // 2)
        x = self._linear_input(site, built) if isinstance(built, Int8Linear) else site.input
        stored = self.constant(pairs, np.uint8, (site.layer, "codes")), self.constant(steps, key=(site.layer, "steps"))
        sizes: dict[str, Any] = {"K": g.inputs, "N": g.outputs, "bits": 4, "block_size": block}
        level = 4 if isinstance(built, Int8Linear) else 1
        return self.op("MatMulNBits", x, *stored, domain=MICROSOFT, accuracy_level=level, **sizes)

    def _int8_linear(self, site: Site, built: IntWeightLinear) -> str:
        codes, scale, choice, key = _array(built.qweight).T, _array(built.scale), built.choice, (site.layer, "codes")
        if not isinstance(built, Int8Linear):
            stored = self.op("Cast", self.constant(codes, np.int8, key), to=onnx.TensorProto.FLOAT)
            return self.op("MatMul", site.input, self.op("Mul", stored, self.constant(scale)))
        x = self._linear_input(site, built)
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

    def _channel_codes(self, x: str, built: Int8Linear) -> str:
        """Rounds a smoothed input on a unit grid with a zero for each channel. The result has its zeros taken off."""
        assert built.input_zero is not None
        zeros, qmax = _array(built.input_zero), input_qmax(built.choice)
        if qmax < 255:
            x = self.op("Min", x, self.constant((qmax - zeros).reshape(-1, *[1] * built.geometry.dims)))
        grid = self.constant(np.ones(len(zeros))), self.constant(zeros, np.uint8)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *grid, axis=1), *grid, axis=1)

    def _static_convolution(self, site: Site, built: Int8Linear, operands: _Operands) -> None:
        g, x = built.geometry, self._smoothed(operands.x, built)
        column = (-1, *[1] * (g.dims + 1))
        codes, scale, bias, pads = operands.weight, operands.scale, operands.bias, operands.pads
        key = (site.layer, "codes") if site.gain is None else None
        writes_float = self.integer_bias and not site.writes_int8
        if writes_float and is_pointwise(g):
            self._pointwise(site, built, operands._replace(x=x))
            return
        assert built.input_zero is not None
        if not built.has_channel_zeros:
            grid = grid_of(built)
            x = self.on_grid(x, grid)
        elif self.integer_bias and site.writes_int8:
            # ONNX Runtime's kernel takes one zero. So each channel's own is added, to padding too, and its share of
            # the sum is taken from the bias.
            grid, zeros = Grid(1.0, 0, input_qmax(built.choice)), _array(built.input_zero)
            if any(pads):
                x, pads = self._padded(x, pads, "constant"), [0] * len(pads)
            x = self.on_grid(self.op("Add", x, self.constant(zeros.reshape(column[:-1]))), grid)
            bias = bias - zeros.repeat(g.outputs // g.inputs) * codes.reshape(g.outputs, -1).sum(1) * scale.astype(
                float
            )
        else:
            grid, x = Grid(1.0, 0), self._channel_codes(x, built)
        if writes_float:  # no int8 kernel does, so the same values are multiplied in float
            stored = self.op("Cast", self.constant(codes, np.int8, key), to=onnx.TensorProto.FLOAT)
            weight = self.op("Mul", stored, self.constant(scale.reshape(column)))
            self._conv(site, g, self._as_float(x), weight, self.constant(bias), pads)
            return
        # The bias is added in 32 bits, so tiny weights get a coarser scale than they would like.
        coarser = np.maximum(scale, np.maximum(np.abs(bias) / grid.scale / 2**30, 1e-20)).astype(np.float32)
        codes, scale = np.round(codes * (scale / coarser).reshape(column)), coarser
        if self.integer_bias:
            unit = scale * np.float32(grid.scale)
            whole, nought = self.constant(np.round(bias / unit), np.int32), self.constant(np.zeros(g.outputs), np.int32)
            stored_bias = self.op("DequantizeLinear", whole, self.constant(unit), nought, axis=0)
        else:
            stored_bias = self.constant(bias)
        key = (site.layer, "weight") if site.gain is None else None
        self._conv(site, g, x, self._int8_weight(codes.astype(np.int8), scale, 0, built, key), stored_bias, pads)

    def _pointwise(self, site: Site, built: Int8Linear, operands: _Operands) -> None:
        """As a matrix product over the channels, for which ONNX Runtime has an int8 kernel that writes float."""
        g, x = built.geometry, operands.x
        axes = list(range(2, g.dims + 2))
        if max(g.stride) > 1:
            bounds = [0] * g.dims, [2**62] * g.dims, axes, g.stride
            x = self.op("Slice", x, *(self.constant(bound, np.int64) for bound in bounds))
        x = self.on_grid(self.op("Transpose", x, perm=[0, *axes, 1]), grid_of(built))
        codes = operands.weight.reshape(g.outputs, g.inputs).T.astype(np.int8)
        key = (site.layer, "matrix") if site.gain is None else None
        product = self.op("MatMul", x, self._int8_weight(codes, np.maximum(operands.scale, 1e-30), 1, built, key))
        y = self.op("Add", product, self.constant(operands.bias))
        self.op("Transpose", y, perm=[0, g.dims + 1, *range(1, g.dims + 1)], output=site.output)

    def _padded(self, x: str, pads: list[int], mode: str) -> str:
        before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
        return self.op("Pad", x, self.constant([0, 0, *before, 0, 0, *after], np.int64), mode=mode)

    def _conv(self, site: Site, g: Geometry, x: str, weight: str, bias: str, pads: list[int]) -> None:
        window = {"kernel_shape": g.size, "strides": g.stride, "dilations": g.dilation}
        self.op("Conv", x, weight, bias, output=site.output, pads=pads, group=g.groups, **window)

    def _convolution(self, site: Site, source: Any, built: nn.Module) -> None:
        g, x = Geometry.of(source), site.input
        gain = np.ones(g.outputs, np.float32) if site.gain is None else site.gain
        own = built.offset if isinstance(built, IntWeightLinear) else source.bias
        bias = (0 if own is None else _array(own)) * gain + (0 if site.shift is None else site.shift)
        pads, column = [*g.before, *g.after], (-1, *[1] * (g.dims + 1))
        if g.padding_mode != "zeros":
            x, pads = self._padded(x, pads, _PAD_MODES[g.padding_mode]), [0] * len(pads)
        key = (site.layer, "weight") if site.gain is None else None
        if not isinstance(built, IntWeightLinear):
            floats = built.float_weight() if isinstance(built, Bf16Linear) else source.weight
            weight = self.constant(_array(floats) * gain.reshape(column), key=key)
            self._conv(site, g, self._as_float(x), weight, self.constant(bias), pads)
            return
        codes, scale = _array(built.qweight) * np.sign(gain).reshape(column), _array(built.scale) * np.abs(gain)
        if isinstance(built, Int8Linear) and built.choice.mode == "static":
            self._static_convolution(site, built, _Operands(x, codes, scale, bias, pads))
            return
        if isinstance(built, Int8Linear):
            axes = list(range(1, g.dims + 2)) if built.choice.per_token else None
            values, x_scale, zero = self._measured(self._smoothed(x, built), built, axes)
            x = self.op("Mul", self.op("Sub", values, zero), x_scale)
        weight = self._int8_weight(codes.astype(np.int8), scale, 0, built, key)
        self._conv(site, g, x, weight, self.constant(bias), pads)
