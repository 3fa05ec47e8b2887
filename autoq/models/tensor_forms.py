"""A tensor of any layout or type as plain dense ones, which a file can hold and whose bytes can be counted."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from autoq import torch_private
from autoq.errors import InputError

_COMPRESSED_ROWS = torch.sparse_csr, torch.sparse_bsr
_COMPRESSED_COLUMNS = torch.sparse_csc, torch.sparse_bsc


def _name(value: torch.dtype | torch.layout) -> str:
    return str(value).removeprefix("torch.")


def is_plain(tensor: Tensor) -> bool:
    """safetensors holds no complex type but complex64."""
    unusual_type = tensor.is_quantized or tensor.dtype in (torch.complex32, torch.complex128)
    return tensor.layout is torch.strided and not unusual_type and not tensor.is_nested


def dense_parts(tensor: Tensor) -> dict[str, Tensor]:
    """A plain tensor is its own only part."""
    if is_plain(tensor):
        return {"values": tensor}
    tensor = tensor.detach()
    if tensor.is_nested:
        raise InputError("a nested tensor cannot be stored; keep it as a padded one, or as several")
    if tensor.is_quantized:
        if tensor.qscheme() == torch.per_tensor_affine:
            scale, zero = torch.tensor(tensor.q_scale(), dtype=torch.float64), torch.tensor(tensor.q_zero_point())
            return {"values": tensor.int_repr(), "scale": scale, "zero": zero}
        scale, zero = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        axis = torch.tensor(tensor.q_per_channel_axis())
        return {"values": tensor.int_repr(), "scale": scale, "zero": zero, "axis": axis}
    if tensor.layout is torch.sparse_coo:
        tensor = tensor.coalesce()
        parts = {"indices": tensor.indices(), "values": tensor.values()}
    elif tensor.layout in _COMPRESSED_ROWS:
        parts = {"starts": tensor.crow_indices(), "indices": tensor.col_indices(), "values": tensor.values()}
    elif tensor.layout in _COMPRESSED_COLUMNS:
        parts = {"starts": tensor.ccol_indices(), "indices": tensor.row_indices(), "values": tensor.values()}
    else:
        parts = {"values": tensor.to_dense()}
    if tensor.is_complex():
        parts["values"] = torch.view_as_real(parts["values"].resolve_conj())
    return parts


def bytes_of(tensor: Tensor) -> int:
    return sum(part.nbytes for part in dense_parts(tensor).values())


def form_of(tensor: Tensor) -> dict[str, Any]:
    """What `joined` needs besides the parts."""
    return {"layout": _name(tensor.layout), "dtype": _name(tensor.dtype), "shape": list(tensor.shape)}


def joined(form: Mapping[str, Any], parts: Mapping[str, Tensor]) -> Tensor:
    """The reverse of `dense_parts`. Sparse indices are checked, since torch would read wherever they point."""
    layout, values, shape = getattr(torch, form["layout"]), parts["values"], form["shape"]
    if "axis" in parts:
        return torch_private.make_per_channel_quantized(values, parts["scale"], parts["zero"], int(parts["axis"]))
    if "scale" in parts:
        return torch_private.make_per_tensor_quantized(values, float(parts["scale"]), int(parts["zero"]))
    if getattr(torch, form["dtype"]).is_complex:
        values = torch.view_as_complex(values)
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(parts["indices"], values, shape, check_invariants=True).coalesce()
    if "starts" in parts:
        indices = parts["starts"], parts["indices"]
        return torch.sparse_compressed_tensor(*indices, values, shape, layout=layout, check_invariants=True)
    return values if layout is torch.strided else values.to_mkldnn()
