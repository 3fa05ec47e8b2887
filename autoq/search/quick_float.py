"""Makes a float model's passes over the data quicker. Its code and its precision stay its own."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from autoq import torch_private

# Below these, setting up oneDNN's multiplication takes about as long as it saves.
_LEAST_WEIGHTS = 2**18
_LEAST_ROWS = 32
_MOST_PACKED = 2**29  # bytes of weights that are kept in oneDNN's layout too. The others are packed anew for each call.


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.dtype == torch.float32


class _Forward:
    def __init__(self, layer: nn.Linear, keeps_packed: bool) -> None:
        self._layer, self._keeps_packed = layer, keeps_packed
        self._packed: Tensor | None = None

    def _weight(self, rows: int) -> Tensor:
        weight = self._layer.weight.contiguous()
        if self._keeps_packed and self._packed is None:
            self._packed = torch_private.pack_float_linear(weight, rows)
        return weight if self._packed is None else self._packed

    def __call__(self, input: Tensor) -> Tensor:
        layer = self._layer
        suits = _is_plain(input) and input.dim() > 1 and input.shape[-1] == layer.in_features
        if not suits or input.numel() < _LEAST_ROWS * layer.in_features or torch.is_grad_enabled():
            return nn.Linear.forward(layer, input)
        if torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
            return nn.Linear.forward(layer, input)
        weight = self._weight(input.numel() // layer.in_features)
        return torch_private.packed_float_linear(input.contiguous(), weight, layer.bias)


@contextmanager
def linears_on_onednn(model: nn.Module, weights_are_fixed: bool = False) -> Iterator[None]:
    """torch multiplies with MKL, which on AMD's CPUs does not use their widest instructions. Only the order of the
    sums differs, as it does with another number of threads. Nothing is timed within this block."""
    mkldnn = torch.backends.mkldnn
    usable = platform.machine() in ("x86_64", "AMD64") and mkldnn.is_available() and mkldnn.enabled
    layers = [
        layer
        for layer in (model.modules() if usable else ())
        if type(layer) is nn.Linear
        and "forward" not in vars(layer)
        and layer.weight.numel() >= _LEAST_WEIGHTS
        and all(map(_is_plain, layer.parameters()))
    ]
    size = 0
    for layer in layers:
        size += layer.weight.nbytes
        vars(layer)["forward"] = _Forward(layer, keeps_packed=weights_are_fixed and size <= _MOST_PACKED)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
