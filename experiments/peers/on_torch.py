"""torch's own quantizers, and torchao."""

import copy
import io
from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from autoq.quant.builder import size_of
from autoq.runtimes.onnx.model import saturates
from autoq.runtimes.tracing import Flat
from autoq.search.profile.layer_times import shares
from experiments.peers.recipes import Entry, Peer


def _entry(model: nn.Module) -> Entry:
    stream = io.BytesIO()
    torch.save(model.state_dict(), stream)
    return Entry(model, stream.tell())


class EagerFloat(Peer):
    def build(self, variant: Any, excluded: Collection[str]) -> Entry:
        return Entry(self.setup.builder.float_model, size_of(self.setup.builder.float_model))


class _ChannelsLast(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.inner(pixel_values.contiguous(memory_format=torch.channels_last))


class _Positional(nn.Module):
    def __init__(self, inner: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, **inputs: Tensor) -> Any:
        return self.inner(*map(inputs.get, self.names))


class _ByModule(Peer):
    @cached_property
    def _work(self) -> dict[str, float]:
        return {name: own.work for name, own in shares(self.setup.builder, self.setup.workload).items() if own.work}

    def work(self) -> dict[str, float]:
        return self._work

    def in_a_row(self, excluded: Collection[str]) -> tuple[nn.Module, list[str]]:
        """ResNet's parts, since FX cannot trace its own forward; and the excluded layers' names there."""
        model = copy.deepcopy(self.setup.builder.float_model)
        stem, body, kept = model.resnet.embedder, model.resnet, set(map(model.get_submodule, excluded))
        parts = nn.Sequential(stem.embedder, stem.pooler, *body.encoder.stages, body.pooler, model.classifier).eval()
        return parts, [name for name, part in parts.named_modules() if part in kept]


class TorchInt8(_ByModule):
    """FX static for convolutional networks, and `quantize_dynamic` for transformers, which FX cannot trace."""

    def build(self, variant: Any, excluded: Collection[str]) -> Entry:
        from torch.ao.quantization import get_default_qconfig_mapping, per_channel_dynamic_qconfig, quantize_dynamic
        from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

        if not self.convolutional:
            model = self.with_linears()
            linears = [name for name, part in model.named_modules() if isinstance(part, nn.Linear)]
            settings = {name: per_channel_dynamic_qconfig for name in linears if name not in excluded}
            return _entry(quantize_dynamic(model, settings, inplace=True))
        (parts, names), mapping = self.in_a_row(excluded), get_default_qconfig_mapping("x86")
        for name in names:
            mapping.set_module_name(name.removesuffix(".convolution"), None)  # with its batch norm and activation
        observed = prepare_fx(parts, mapping, (self.setup.workload.example["pixel_values"],))
        for batch in self.calibration(excluded):
            observed(batch["pixel_values"])
        return _entry(_ChannelsLast(convert_fx(observed)))


class TorchAo(_ByModule):
    """Timed under `torch.compile`. Convolutional networks get static PT2E, and transformers per-token `quantize_`.

    Without VNNI that runs far more slowly than float, so there transformers get dynamic PT2E.
    """

    def _pt2e(self, model: nn.Module, names: Collection[str], batches: list[dict[str, Tensor]]) -> nn.Module:
        import torchao.quantization.pt2e.quantizer.x86_inductor_quantizer as x86
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        settings = {"is_dynamic": not self.convolutional, "reduce_range": saturates()}
        config, quantizer = x86.get_default_x86_inductor_quantization_config(**settings), x86.X86InductorQuantizer()
        if self.convolutional:
            quantizer.set_global(config)
        else:  # set globally, it would also round the inputs of elementwise products
            quantizer.set_function_type_qconfig(nn.functional.linear, config)
        for name in names:
            quantizer.set_module_name_qconfig(f"model.{name.removesuffix('.convolution')}", None)
        flat = Flat(model, self.setup.caller, batches[0])
        inputs, shapes = flat.example(batches)
        observed = prepare_pt2e(torch.export.export(flat, inputs, dynamic_shapes=shapes).module(), quantizer)
        for batch in batches:
            observed(*flat.tensors(batch))
        return _Positional(convert_pt2e(observed), flat.names)

    def build(self, variant: Any, excluded: Collection[str]) -> Entry:
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        if self.convolutional:
            parts, names = self.in_a_row(excluded)
            model = self._pt2e(parts, names, [{"input": batch["pixel_values"]} for batch in self.calibration(excluded)])
            return _entry(_ChannelsLast(model.inner))
        model = self.with_linears()
        if saturates():
            return _entry(self._pt2e(model, excluded, [self.setup.splits.first, self.setup.workload.example]))
        config = Int8DynamicActivationInt8WeightConfig()
        quantize_(model, config, lambda part, name: isinstance(part, nn.Linear) and name not in excluded)
        return _entry(model)

    def for_timing(self, variant: Any, excluded: Collection[str]) -> Entry:
        model, size = self.build(variant, excluded)
        import torch._inductor.config as inductor

        inductor.freezing = inductor.cpp_wrapper = True  # as options of the call, they would come after the tracing
        return Entry(torch.compile(model, dynamic=False), size)
