"""Tells whether a quantized model was made from a float one, by its tensors alone."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from autoq.quant.builder import Builder, plan_of
from autoq.quant.layers.embedding import QuantEmbedding
from autoq.quant.layers.linear import IntWeightLinear, QuantLinear
from autoq.quant.layers.recurrent import QuantRecurrent
from autoq.quant.rotation import rotated_back, rotation_of

NEAREST_STEPS = 0.51  # half a step, and float rounding
_TYPICAL_STEPS = 1.5  # as a root mean square: GPTQ moves weights on purpose, and below 8 bits some are clipped
_LARGEST_MULTIPLIER = 127  # of a low-bit group


def _weight_pairs(model: nn.Module, builder: Builder) -> Iterator[tuple[QuantLinear | QuantEmbedding, Tensor]]:
    """Each quantized matrix or table, and the float weight in its place."""
    for name, module in model.named_modules():
        if name not in builder.layers:
            continue
        source = builder.layers[name].source
        if isinstance(module, QuantLinear | QuantEmbedding):
            yield module, source.weight
        elif isinstance(module, QuantRecurrent):
            for key, part in module.named_children():
                assert isinstance(part, QuantLinear)
                yield part, getattr(source, f"weight_{key}")


def _is_rounded_from(layer: QuantLinear | QuantEmbedding, weight: Tensor, by_gptq: bool) -> bool:
    geometry = layer.geometry
    if isinstance(layer, QuantEmbedding):
        slack = torch.finfo(layer.float_dtype).eps * weight.abs()
        error = ((layer.weight - weight.float()).abs() - slack).clamp(min=0)
    elif isinstance(layer, IntWeightLinear):
        error = geometry.by_group(layer.float_weight() - weight)
        if (factor := getattr(layer, "factor", None)) is not None:
            error = error / factor.reshape(geometry.groups, 1, -1, 1)
        error = rotated_back(error, rotation_of(layer.choice, geometry.inputs)).abs()
    else:
        return layer.float_weight().equal(weight.bfloat16().float() if layer.choice.mode == "bf16" else weight.float())
    steps = error.reshape(len(weight), -1) / layer.scale.reshape(-1, 1).clamp(min=1e-30)
    if geometry.weight_group:
        return bool((steps / _LARGEST_MULTIPLIER).square().mean().sqrt() <= _TYPICAL_STEPS)
    return bool(steps.square().mean().sqrt() <= _TYPICAL_STEPS if by_gptq else steps.max() <= NEAREST_STEPS)


@torch.no_grad()
def could_be_made_from(model: nn.Module, builder: Builder) -> bool:
    """Its float tensors must be those of the builder's model, and its quantized weights within rounding of those."""
    floats = builder.prepared.state_dict()
    for name, parameter in model.named_parameters():
        if name in floats and not torch.equal(floats[name], parameter):
            return False
    for name, kept in model.named_buffers():
        # A buffer may have grown, and the last digits of a computed one depend on the CPU.
        comparable = name in floats and floats[name].shape == kept.shape and kept.layout is torch.strided
        if comparable and kept.is_floating_point() and not floats[name].allclose(kept, equal_nan=True):
            return False
    any_gptq = any(choice.rounding == "gptq" for choice in plan_of(model).values())
    for layer, weight in _weight_pairs(model, builder):
        # A table may have the codes of the linear layer that it is tied to.
        by_gptq = any_gptq if isinstance(layer, QuantEmbedding) else layer.choice.rounding == "gptq"
        if not _is_rounded_from(layer, weight, by_gptq):
            return False
    return True
