"""ONNX Runtime and OpenVINO: the same plan, with autoq's own scales, as a standard ONNX file."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import onnx
import torch
from onnx import helper
from torch import nn

from autoq.errors import InputError, one_line
from autoq.models.batches import named_tensors, parts_of, relative_error
from autoq.quant import machine
from autoq.quant.builder import Builder, Record, Rewrites
from autoq.quant.calibrator import first_input
from autoq.quant.choice import INT8_MODES, SKIP, Choice, Plan
from autoq.quant.layers.base import Layer
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.ranges import fit_range
from autoq.runtimes.base import Runtime
from autoq.runtimes.onnx import differences, guards
from autoq.runtimes.onnx.encoding import Encoder
from autoq.runtimes.onnx.export import DOMAIN, OPSET, export, has_onnx_form
from autoq.runtimes.onnx.graph import Graph, Site
from autoq.runtimes.onnx.model import SESSIONS, OnnxModel, Signature, saturates
from autoq.runtimes.onnx.noise import Samples
from autoq.runtimes.onnx.shape_bounds import ShapeBounds
from autoq.runtimes.onnx.writer import MICROSOFT, Grid, Writer, grid_of
from autoq.runtimes.tracing import Flat

_RANGE_BATCHES = 8  # for the tensors that are no layer's input
_EXPORTS: "WeakKeyDictionary[Builder, tuple[Graph, Signature, Any]]" = WeakKeyDictionary()  # both runtimes use one


def _serialized(
    writer: Writer,
    inputs: Iterable[Any],
    outputs: Iterable[Any],
    more: onnx.ModelProto | None = None,
    bounds: ShapeBounds | None = None,
) -> bytes:
    if bounds:
        guards.guard(writer, bounds)
    graph = helper.make_graph(writer.nodes, "autoq", list(inputs), list(outputs), writer.constants)
    opsets = [o for o in more.opset_import if o.domain != DOMAIN] if more else [helper.make_opsetid("", OPSET)]
    opsets += [helper.make_opsetid(MICROSOFT, 1)] * any(node.domain == MICROSOFT for node in writer.nodes)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="autoq")
    if more:
        used = {name for node in writer.nodes for name in node.input} | {output.name for output in graph.output}
        nested = any(attribute.HasField("g") for node in writer.nodes for attribute in node.attribute)
        model.graph.initializer.extend(t for t in more.graph.initializer if nested or t.name in used)
        model.functions.extend(more.functions)
    if bounds:
        guards.describe(model, bounds)
    return model.SerializeToString()


class OnnxBased(Runtime):
    smoothing_costs = True
    encodes_convolutions: ClassVar[bool]  # its int8 convolution must write int8, and takes an int32 bias
    has_four_bits: ClassVar[bool] = False

    def start(self, calibration: Iterable[Any], example: Any) -> None:
        builder, example = self.builder, parts_of(example)[0]
        batches = [part for batch in itertools.islice(calibration, _RANGE_BATCHES) for part in parts_of(batch)]
        if builder not in _EXPORTS:
            model, signature, traced = export(builder, [example, *batches])
            convolutions = {name for name, layer in builder.layers.items() if layer.is_convolution}
            _EXPORTS[builder] = Graph(model, convolutions), signature, traced
        self.graph, self.signature, traced = _EXPORTS[builder]
        if self.graph.residual_adds:
            self.options["int8_residuals"] = True
        if self.graph.attention_products:
            self.options["int8_attention"] = False
        if self.graph.convolutions and self.encodes_convolutions:
            self.options["int8_outputs"] = False
        self._flat = Flat(builder.prepared, builder.caller, example)
        self._samples = cache(partial(Samples, builder, batches or [example]))
        try:
            self._ranges = self._calibrate(self._flat, [*batches, example], traced)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{self.name} cannot run the exported model ({one_line(error)}); use runtime: torch"
            ) from error

    def _calibrate(self, flat: Flat, batches: Sequence[Any], traced: Any) -> dict[str, tuple[float, float]]:
        """Runs the float graph: checks it against the model, and records the ranges that the options need."""
        graph, layers = self.graph, self.builder.layers
        made = [site.output for site in graph.sites if layers[site.layer].is_convolution]
        names = {graph.after_relu(name) for name in made + [node.output[0] for node in graph.residual_adds]}
        watched = sorted(names | {name for node in graph.attention_products for name in node.input})
        writer = self._write(Plan(dict.fromkeys(layers, SKIP)))
        ends = [writer.op(reduce, name, keepdims=0) for name in watched for reduce in ("ReduceMin", "ReduceMax")]
        outputs = [
            *graph.model.graph.output,
            *(helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, []) for n in ends),
        ]
        session = SESSIONS[self.name](
            _serialized(writer, graph.model.graph.input, outputs, graph.model), torch.get_num_threads(), False
        )
        seen, count = [], len(graph.model.graph.output)

        def run(*tensors: torch.Tensor) -> list[np.ndarray]:
            return session({name: t.contiguous().numpy() for name, t in zip(flat.names, tensors, strict=True)})

        bounds = flat.checked(
            self.signature.bounds, traced, lambda *own: list(map(torch.from_numpy, run(*own)[:count]))
        )
        self.signature = replace(self.signature, bounds=bounds)
        for place, batch in enumerate(batches):
            if why := bounds.objection({n: t.shape for n, t in zip(flat.names, flat.tensors(batch), strict=True)}):
                raise InputError(f"the model cannot be exported for all of its batches: {why}; use runtime: torch")
            found = run(*flat.tensors(batch))
            if place in (0, len(batches) - 1):
                expected = named_tensors(self.builder.caller(self.builder.prepared, batch))
                if relative_error([torch.from_numpy(array) for array in found[:count]], expected) > 1e-3:
                    raise InputError(
                        f"the exported graph computes something else than the model{self._where_float_parts(batch)}; "
                        "use runtime: torch"
                    )
            seen.append(np.array(found[count:]).reshape(-1, 2))
        low, high = np.min(seen, 0)[:, 0], np.max(seen, 0)[:, 1]
        return {name: (float(a), float(b)) for name, a, b in zip(watched, low, high, strict=True)}

    def _tensors(self, plan: Plan, batch: Any) -> dict[str, np.ndarray]:
        """The input and the output of each layer, as the plan's graph computes them."""
        graph, writer = self.graph, self._write(plan)
        names = sorted({name for site in graph.sites for name in (site.input, graph.after_relu(site.output))})
        outputs = [onnx.ValueInfoProto(name=writer.op("Identity", name)) for name in names]
        session = SESSIONS[self.name](
            _serialized(writer, graph.model.graph.input, outputs, graph.model), torch.get_num_threads(), False
        )
        inputs = zip(self._flat.names, self._flat.tensors(batch), strict=True)
        return dict(zip(names, session({name: t.contiguous().numpy() for name, t in inputs}), strict=True))

    def _where_float_parts(self, batch: Any) -> str:
        layers = self.builder.layers
        inputs: dict[str, list[torch.Tensor]] = {site.layer: [] for site in self.graph.sites}

        def keep(name: str, module: nn.Module, args: tuple, kwargs: dict) -> None:
            inputs[name].append(first_input(args, kwargs).clone())

        with ExitStack() as hooks:
            for name in inputs:
                hooks.enter_context(
                    layers[name].module.register_forward_pre_hook(partial(keep, name), with_kwargs=True)
                )
            self.builder.caller(self.builder.prepared, batch)
        layer = differences.first_wrong_input(
            self.graph, self._tensors(Plan(dict.fromkeys(layers, SKIP)), batch), inputs
        )
        return f', first in the input of layer "{layer}"' if layer else ", after its last layer"

    def difference_from_torch(self, plan: Plan, batch: Any) -> str:
        """For the error of an export that is too far from the same plan on torch."""
        built = {site.layer: self._layer(site.layer, plan[site.layer]) for site in self.graph.sites}
        layer, error = differences.furthest_layer(self.graph, self._tensors(plan, batch), built)
        return f'On the same input, layer "{layer}" ({plan[layer]}) differs most, by {error:.1%}'

    def offers(self, layer: Layer, choice: Choice) -> bool:
        if not has_onnx_form(layer) or choice.reduce_range is True:  # ONNX has no 7-bit type
            return False
        if choice.weight_bits == 5:  # MatMulNBits has kernels for 4 and 8 bits, and none between
            return False
        if choice.weight_bits == 4:
            return self.has_four_bits and isinstance(layer.source, nn.Linear) and choice.mode != "static"
        if isinstance(layer.source, nn.Embedding):
            return True
        return choice.mode == "static" or (choice.mode == "dynamic" and not layer.is_convolution)

    def ranges(self) -> list[bool | str]:
        return ["weights"] if saturates() else [False]

    def _range_grid(self, name: str, signed: bool = False) -> Grid:
        low, high = self._ranges[name]
        if signed:
            qmax = 63 if saturates() else 127
            return Grid(max(-low, high, 1e-20) / qmax, 0, qmax, True)
        lowest, highest = self.graph.distinguished(name)
        margin = abs(min(high, highest) - max(low, lowest)) / 255  # fitting the zero moves each end by under a step
        ends = torch.tensor([low, high]).clamp(lowest - margin, highest + margin)
        scale, zero = fit_range(ends[0], ends[1], 255, False)
        return Grid(max(scale.item(), 1e-20), int(zero))

    def _layer(self, name: str, choice: Choice) -> nn.Module:
        return self.builder.layer(name, choice, "portable")  # which leaves the weight unpacked

    def _writer(self) -> Writer:
        return Writer(self.encodes_convolutions, self.name == "onnxruntime" and saturates())

    def _write(self, plan: Plan) -> Writer:
        writer, layers = self._writer(), self.builder.layers
        built = {site.layer: self._layer(site.layer, plan[site.layer]) for site in self.graph.sites}
        encoder = Encoder(self.graph, built, plan.options, self._range_grid, self._samples)
        encoded = encoder.grids(self.encodes_convolutions)
        attention = {node.output[0] for node in self.graph.attention_products if plan.options.get("int8_attention")}
        for step in self.graph.steps:
            output = step.output if isinstance(step, Site) else step.output[0]
            raw = f"{output}_float" if output in encoded else output
            if isinstance(step, Site):
                site = replace(step, output=raw, writes_int8=self.graph.after_relu(output) in encoded)
                writer.layer(site, layers[step.layer].source, built[step.layer])
            else:
                node = onnx.NodeProto()
                node.CopyFrom(step)
                node.output[0] = raw
                if limits := self.graph.index_limits(step):
                    node.input[1] = writer.checked_index(step.input[1], *limits)
                if output in attention:
                    node.input[:] = [writer.on_grid(x, self._range_grid(x, bool(i))) for i, x in enumerate(step.input)]
                writer.nodes.append(node)
            if output in encoded:
                writer.on_grid(raw, encoded[output], output)
        return writer

    def build(self, plan: Plan) -> OnnxModel:
        layers, model = self.builder.layers, self.graph.model
        placed = {site.layer for site in self.graph.sites}
        lost = {name: "it has no int8 form in ONNX" for name in layers if plan[name] != SKIP and name not in placed}
        unfit = [name for name, own in plan.items() if own.is_low_bit and not self.offers(layers[name], own)]
        lost |= {name: f"{self.name} has no kernel for it in {plan[name].weight_bits} bits" for name in unfit}
        choices = {name: SKIP if name in lost else choice for name, choice in plan.items()}
        kernels = {name: self.name for name, choice in choices.items() if choice != SKIP}
        plan = Plan(choices, plan.options, {**plan.reasons, **lost, **self.builder.outside_layers}, kernels)
        graph = _serialized(self._write(plan), model.graph.input, model.graph.output, model, self.signature.bounds)
        return OnnxModel(graph, self.name, self.signature, Record(plan, Rewrites(), {}))

    def layer_call(self, name: str, choice: Choice, kernel: str, args: tuple, kwargs: dict) -> Callable[[], Any]:
        layer, writer = self.builder.layers[name], self._writer()
        if not has_onnx_form(layer):
            return partial(layer.module.forward, *args, **kwargs)
        x, built = first_input(args, kwargs).contiguous().numpy(), self._layer(name, choice)
        source, result, kind = "x", "y", onnx.TensorProto.FLOAT
        if isinstance(built, Int8Linear) and built.geometry.dims:
            # Between convolutions tensors stay in int8, so only a layer that smooths pays for converting them.
            grid, kind = grid_of(built) if built.factor is None else Grid(1.0, 0), onnx.TensorProto.UINT8
            ends = writer.constant(grid.scale), writer.constant(grid.zero, np.uint8)
            if built.factor is None:
                x, source = np.zeros(x.shape, np.uint8), writer.op("DequantizeLinear", "x", *ends)
                writer.grids[source] = grid
        writer.layer(Site(name, source, result, writes_int8=kind == onnx.TensorProto.UINT8), layer.source, built)
        if kind == onnx.TensorProto.UINT8:
            result = writer.op("QuantizeLinear", result, *ends)
        inputs = [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)]
        graph = _serialized(writer, inputs, [helper.make_tensor_value_info(result, kind, None)])
        return partial(SESSIONS[self.name](graph, torch.get_num_threads(), False), {"x": x})

    def size(self, model: nn.Module) -> int:
        assert isinstance(model, OnnxModel)
        return len(model.graph)


class OnnxRuntime(OnnxBased):
    name = "onnxruntime"
    encodes_convolutions = has_four_bits = True


class OpenVino(OnnxBased):
    name = "openvino"
    encodes_convolutions = False

    def start(self, calibration: Iterable[Any], example: Any) -> None:
        super().start(calibration, example)
        if machine.has_bf16():
            self.options["bf16_rest"] = True

    def offers(self, layer: Layer, choice: Choice) -> bool:
        if choice.mode in INT8_MODES and saturates() and not choice.reduce_range:
            return False
        return super().offers(layer, choice) and (choice.mode != "dynamic" or bool(choice.per_token))
