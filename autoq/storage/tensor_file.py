"""A model's tensors as a safetensors file, which takes only dense ones that each have a memory of their own."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from autoq.errors import InputError, one_line
from autoq.models.tensor_forms import dense_parts, form_of, is_plain, joined


def _identity(tensor: Tensor) -> Any:
    """The same for two tensors that are one."""
    if not is_plain(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


@dataclass
class Contents:
    stored: dict[str, Tensor] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # second names, with the first
    forms: dict[str, Any] = field(default_factory=dict)  # of the tensors that are stored as parts
    _memories: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], left_out: Collection[str]) -> "Contents":
        found, first_names = cls(), dict[Any, str]()
        for name, tensor in tensors.items():
            if tensor.is_meta:
                raise InputError(f'model: tensor "{name}" is on the meta device, so it has no values to save')
            first = first_names.setdefault(_identity(tensor), name)
            if first != name:
                found.aliases[name] = first
            elif not is_plain(tensor):
                parts = dense_parts(tensor)
                found.forms[name] = form_of(tensor) | {"parts": list(parts)}
                for key, part in parts.items():
                    found._add(f"{name}:{key}", part)
            elif name not in left_out:
                found._add(name, tensor)
        return found

    def _add(self, name: str, tensor: Tensor) -> None:
        # A conjugate or a negative may be only a flag on the original's memory, which is what would be written.
        tensor = tensor.detach().resolve_conj().resolve_neg()
        fills_its_memory = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        if not fills_its_memory or tensor.data_ptr() in self._memories:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        self._memories.add(tensor.data_ptr())
        self.stored[name] = tensor

    def write(self, path: Path) -> None:
        save_file(self.stored, path)


def read(path: Path, forms: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors map the file."""
    try:
        tensors = load_file(path)
        for name, form in forms.items():
            tensors[name] = joined(form, {key: tensors.pop(f"{name}:{key}") for key in form["parts"]})
    except (SafetensorError, RuntimeError) as error:
        raise InputError(f"{path} is truncated or damaged ({one_line(error)})") from None
    return tensors
