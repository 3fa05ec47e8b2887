"""Checksums of tensors and of a model's weights."""

import hashlib

import torch
from torch import Tensor, nn

from autoq.models.tensor_forms import dense_parts, is_plain


def raw_bytes(tensor: Tensor) -> memoryview:
    if not is_plain(tensor):
        return memoryview(b"".join(map(raw_bytes, dense_parts(tensor).values())))
    return tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1).view(torch.uint8).numpy().data


def weights_checksum(model: nn.Module) -> str:
    """Of what a checkpoint holds. Other buffers are computed on loading, and their last digits depend on the CPU."""
    checksum = hashlib.sha256()
    for value in model.state_dict().values():
        if isinstance(value, Tensor):
            checksum.update(raw_bytes(value))
    return checksum.hexdigest()
