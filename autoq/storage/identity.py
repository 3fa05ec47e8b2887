"""Tells a delivered model from one that was changed since."""

import hashlib

from torch import Tensor, nn

from autoq.models.checksums import raw_bytes
from autoq.quant.builder import plan_of
from autoq.quant.choice import digest
from autoq.runtimes.onnx.model import OnnxModel


def model_checksum(model: nn.Module) -> str:
    """Of a delivered model's plan, weights, codes and scales. Saving and loading keep it, on any machine."""
    if isinstance(model, OnnxModel):
        return hashlib.sha256(model.graph).hexdigest()
    checksum = hashlib.sha256(digest(plan_of(model)).encode())  # how inputs are rounded may show in no tensor
    for name, value in sorted(model.state_dict().items()):
        if isinstance(value, Tensor):
            checksum.update(name.encode())
            checksum.update(raw_bytes(value))
    return checksum.hexdigest()
