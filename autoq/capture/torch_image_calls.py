"""What the IR's activations, norms, pools and interpolations are in torch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.capture.torch_calls import TorchCall, torch_call
from autoq.capture.values import Externals
from autoq.engine.ir.activations import Activate, PRelu
from autoq.engine.ir.image_ops import BatchNorm, GroupNorm, Norm, Resampling, SamplingKind
from autoq.quant.kernels.base import ACTIVATIONS

_ACTIVATIONS: Mapping[str, Callable[..., Tensor]] = ACTIVATIONS | {
    "leaky_relu": F.leaky_relu,
    "clamp": torch.clamp,
    "elu": F.elu,
    "celu": F.celu,
    "selu": F.selu,
    "softplus": F.softplus,
    "mish": F.mish,
}
_MODES = {  # for one, two and three spatial axes
    SamplingKind.BY_NEAREST: ["nearest"] * 3,
    SamplingKind.BY_NEAREST_EXACT: ["nearest-exact"] * 3,
    SamplingKind.BY_LINEAR: ["linear", "bilinear", "trilinear"],
    SamplingKind.BY_CUBIC: ["bicubic"] * 3,
}


@torch_call.register
def _activate(op: Activate, externals: Externals) -> TorchCall:
    return TorchCall(_ACTIVATIONS[op.activation.kind], (op.x, *op.activation.parameters))


def _prelu_by_last_axis(x: Tensor, slopes: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * slopes)


@torch_call.register
def _prelu(op: PRelu, externals: Externals) -> TorchCall:
    return TorchCall(_prelu_by_last_axis, (op.x, op.slopes))


@torch_call.register
def _norm(op: Norm, externals: Externals) -> TorchCall:
    norm, width = op.parameters, op.x.shape[-1:]
    if op.kind == "rms_norm":
        return TorchCall(F.rms_norm, (op.x, width, norm.weight, norm.eps))
    return TorchCall(F.layer_norm, (op.x, width, norm.weight, norm.bias, norm.eps))


@torch_call.register
def _batch_norm(op: BatchNorm, externals: Externals) -> TorchCall:
    norm = op.parameters
    return TorchCall(F.batch_norm, (op.x, norm.mean, norm.variance, norm.weight, norm.bias), {"eps": norm.eps})


@torch_call.register
def _group_norm(op: GroupNorm, externals: Externals) -> TorchCall:
    norm = op.parameters
    return TorchCall(F.group_norm, (op.x, op.groups, norm.weight, norm.bias, norm.eps))


@torch_call.register
def _resampling(op: Resampling, externals: Externals) -> TorchCall:
    sampling, dims, sizes = op.sampling, op.x.rank - 2, op.out.shape[2:]
    pool = f"{'max' if sampling.takes_maximum else 'avg'}_pool{dims}d"
    if window := sampling.window:
        options: dict[str, Any] = {"ceil_mode": window.ceil_mode}
        if sampling.takes_maximum:
            options["dilation"] = window.dilation
        else:
            options["count_include_pad"] = sampling.counts_padding
        if sampling.divisor:
            options["divisor_override"] = sampling.divisor
        return TorchCall(getattr(F, pool), (op.x, window.size, window.stride, window.padding), options)
    if sampling.kind is SamplingKind.BY_BINS:
        return TorchCall(getattr(F, f"adaptive_{pool}"), (op.x, sizes))
    options = {"scale_factor": sampling.factors} if sampling.factors else {"size": sizes}
    options |= {"mode": _MODES[sampling.kind][dims - 1], "align_corners": sampling.aligns_corners or None}
    return TorchCall(F.interpolate, (op.x,), options)
