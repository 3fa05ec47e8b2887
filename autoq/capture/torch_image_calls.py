"""What the IR's activations, norms and pools are in torch."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from autoq.capture.torch_calls import TorchCall, torch_call
from autoq.capture.values import Externals
from autoq.engine.ir.activations import Activate, PRelu
from autoq.engine.ir.image_ops import BatchNorm, Norm, Pooling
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
def _pooling(op: Pooling, externals: Externals) -> TorchCall:
    window = op.window
    args = op.x, window.size, window.stride, window.padding
    if op.reduction == "average":
        return TorchCall(F.avg_pool2d, args)
    return TorchCall(F.max_pool1d if op.x.rank == 3 else F.max_pool2d, (*args, window.dilation, window.ceil_mode))
