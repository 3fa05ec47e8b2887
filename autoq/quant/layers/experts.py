"""transformers' mixtures of experts, whose weights are stacked in one tensor, as a linear layer for each expert."""

from typing import Any

import torch
from torch import Tensor, nn

from autoq.quant.layers.grafts import Graft
from autoq.quant.layers.registry import linear_of


def _names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class Experts(Graft):
    @classmethod
    def fits(cls, module: Any) -> bool:
        """These attributes are transformers' contract for a module whose forward may be exchanged."""
        if not {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys():
            return False
        stacked = all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in _names(module))
        return stacked and not getattr(module, "has_post_expert_norm", False)

    @classmethod
    def take_layers(cls, module: Any) -> dict[str, Any]:
        found = {}
        for name in _names(module):
            weights = module._parameters.pop(name).detach()
            biases = module._parameters.pop(f"{name}_bias").detach() if module.has_bias else [None] * len(weights)
            found[name] = nn.ModuleList(map(linear_of, weights.mT if module.is_transposed else weights, biases)).eval()
        return found

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (ups, downs), total = (getattr(self, name) for name in _names(self)), torch.zeros_like(hidden_states)
        for expert in top_k_index[top_k_index < len(ups)].unique().tolist():
            tokens, places = torch.where(top_k_index == expert)
            inner = (self._apply_gate if self.has_gate else self.act_fn)(ups[expert](hidden_states[tokens]))
            total.index_add_(0, tokens, (downs[expert](inner) * top_k_weights[tokens, places, None]).to(total.dtype))
        return total
