"""Tells a delivered model from one that was changed since."""

import hashlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from autoq.models.checksums import raw_bytes
from autoq.models.copies import loose_tensors
from autoq.quant.builder import plan_of, record_of
from autoq.quant.choice import digest
from autoq.quant.kernels.memory import has_memory
from autoq.quant.layers.base import QuantLayer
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
    for layer in model.modules():
        if isinstance(layer, QuantLayer):
            checksum.update(str(layer.float_dtype).encode())
    return checksum.hexdigest()


def _other_checksums(model: nn.Module) -> dict[str, str]:
    """Of the tensors that are saved but are in no state dict. The keys have shapes, so a cache that grows is new."""
    if isinstance(model, OnnxModel):
        return {}
    tensors = loose_tensors(model)
    for name, module in model.named_modules():
        if not isinstance(module, QuantLayer):
            for key, buffer in module.named_buffers(recurse=False):
                if key in module._non_persistent_buffers_set:
                    tensors[f"{name}.{key}"] = buffer
    return {
        f"{name} {list(tensor.shape)}": hashlib.sha256(raw_bytes(tensor)).hexdigest()
        for name, tensor in tensors.items()
        if has_memory(tensor)
    }


def identity_of(fresh: nn.Module, called: nn.Module) -> dict[str, Any]:
    """For the evidence of a model that is handed over. A tensor that the judged copy's calls changed is left out."""
    after_calls = _other_checksums(called)
    steady = {key: checksum for key, checksum in _other_checksums(fresh).items() if after_calls.get(key) == checksum}
    return {"model": model_checksum(fresh), "other_tensors": steady}


def without_identity(evidence: Mapping[str, Any]) -> dict[str, Any]:
    """For another model than the one that `identity_of` described."""
    return {key: value for key, value in evidence.items() if key not in ("model", "other_tensors")}


def is_as_judged(model: nn.Module, checksum: str | None) -> bool:
    """Whether it has that `model_checksum`, and its other tensors are those of its evidence."""
    if model_checksum(model) != checksum:
        return False
    evidence = record_of(model).evidence or {}
    judged, present = evidence.get("other_tensors", {}), _other_checksums(model)
    return all(present[key] == judged[key] for key in present.keys() & judged.keys())
