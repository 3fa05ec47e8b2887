"""`nn.MultiheadAttention` as four linear layers, which the fused float paths cannot bypass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from autoq.models.swapped import is_capturing, read_only
from autoq.quant.layers.registry import linear_of


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)


class MultiheadAttention(nn.Module):
    # TransformerEncoderLayer takes its fused path, on the float weights, only if this is true.
    _qkv_same_embed_dim = False

    def __init__(self, source: nn.MultiheadAttention) -> None:
        super().__init__()
        separate = source.q_proj_weight, source.k_proj_weight, source.v_proj_weight
        weights = source.in_proj_weight.chunk(3) if source._qkv_same_embed_dim else separate
        biases = (None,) * 3 if source.in_proj_bias is None else source.in_proj_bias.chunk(3)
        self.q_proj, self.k_proj, self.v_proj = (
            linear_of(w.clone(), None if b is None else b.clone()) for w, b in zip(weights, biases, strict=True)
        )
        self.out_proj = linear_of(source.out_proj.weight, source.out_proj.bias)
        self.bias_k, self.bias_v = source.bias_k, source.bias_v
        self.num_heads, self.batch_first, self.add_zero_attn = (
            source.num_heads,
            source.batch_first,
            source.add_zero_attn,
        )

    def _joined(self, name: str) -> Any:
        parts = [getattr(part, name) for part in (self.q_proj, self.k_proj, self.v_proj)]
        if parts[0] is None:
            return None
        return read_only((3 * len(parts[0]), *parts[0].shape[1:]), parts[0].dtype, lambda: torch.cat(parts))

    @property
    def in_proj_weight(self) -> Tensor:
        return self._joined("weight")

    @property
    def in_proj_bias(self) -> Tensor | None:
        return self._joined("bias")

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        single = query.dim() == 2
        q, k, v = (
            x[None] if single else x if self.batch_first else x.transpose(0, 1)
            for x in (self.q_proj(query), self.k_proj(key), self.v_proj(value))
        )
        batch, keys = q.shape[0], k.shape[1]
        mask = None
        if attn_mask is not None:
            mask = _additive(attn_mask, q)
            mask = mask.unflatten(0, (batch, self.num_heads)) if mask.dim() == 3 else mask
        elif is_causal:
            raise RuntimeError("is_causal is only a hint: pass the causal attn_mask too")
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q).reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (torch.cat([x, b.expand(batch, 1, -1)], 1) for x, b in ((k, self.bias_k), (v, self.bias_v)))
        if self.add_zero_attn:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        if mask is not None and (added := (self.bias_k is not None) + self.add_zero_attn):
            mask = F.pad(mask, (0, added))
        q, k, v = (x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in (q, k, v))
        weights = None
        if need_weights:
            scores = (q * q.shape[-1] ** -0.5) @ k.transpose(2, 3)
            weights = (scores if mask is None else scores + mask).softmax(-1)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights[0] if single else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask)
        mixed = mixed.transpose(1, 2).flatten(2)
        return self.out_proj(mixed[0] if single else mixed if self.batch_first else mixed.transpose(0, 1)), weights


def zero_padding(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
    """A hook for an encoder's last layer. The conditions are those under which torch takes its nested-tensor path."""
    padding = kwargs.get("src_key_padding_mask")
    if padding is None or kwargs.get("src_mask") is not None or output.dim() != 3:
        return output
    if not torch.backends.mha.get_fastpath_enabled() or layer.training or is_capturing():
        return output
    if output.requires_grad or type(output) is not Tensor:
        return output
    padded = padding != 0
    is_left_aligned = (padded[:, 1:] >= padded[:, :-1]).all()
    return output.masked_fill(padded[..., None] & is_left_aligned, 0)


def leave_nested_path(encoder: nn.TransformerEncoder) -> None:
    """The encoder's nested-tensor path is float only. It returns zeros at padded positions, so that is kept."""
    if getattr(encoder, "use_nested_tensor", False):
        encoder.use_nested_tensor = False
        encoder.layers[-1].register_forward_hook(zero_padding, with_kwargs=True)
