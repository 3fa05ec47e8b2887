"""A quantized model as one module that capture can take whole: tensors in, tensors out, and no layer left to torch."""

import copy
from dataclasses import replace

from torch import Tensor, nn

from autoq.capture.compiler import Settings
from autoq.capture.fused import fused_in
from autoq.models.batches import named_tensors
from autoq.models.caller import call
from autoq.models.copies import copy_of
from autoq.models.sentence_transformers.sentence_sources import EmbeddingHead
from autoq.quant.discovery import is_known_layer
from autoq.quant.kernels.registry import KERNELS
from autoq.quant.layers.base import QuantLayer
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.layers.linear import Bf16Linear
from autoq.runtimes.tracing import Flat


class _EngineBf16Linear(Bf16Linear):
    """The compiler leaves only Bf16Linear itself to oneDNN."""


def _on_engine(layer: QuantLayer, kernel: str) -> QuantLayer:
    """A search may have found another kernel faster. Every int8 kernel computes the same sums."""
    if isinstance(layer, Int8Linear) and layer.kernel != kernel and KERNELS[kernel].supports(layer.geometry):
        moved = copy.copy(layer)
        moved.kernel = kernel
        moved.qweight = layer.qweight
        return moved
    if type(layer) is Bf16Linear:
        moved_floats = copy.copy(layer)
        moved_floats.__class__ = _EngineBf16Linear
        return moved_floats
    return layer


class Whole(nn.Module):
    """It has a copy of the model, on the same tensors. A sentence-transformers head is a part of it, and no hook."""

    def __init__(self, flat: Flat, kernel: str) -> None:
        super().__init__()
        layers = {part: _on_engine(part, kernel) for part in flat.model.modules() if isinstance(part, QuantLayer)}
        self.model = copy_of(flat.model, True, layers)
        self.keywords = flat.names[flat.positional :]
        hooks = self.model._forward_hooks
        heads = {key: hook for key, hook in hooks.items() if isinstance(hook, EmbeddingHead)}
        for key in heads:
            del hooks[key]
        self.heads = list(heads.values())
        self.head_modules = nn.ModuleList(part for head in self.heads for part in head.modules)
        self.eval()

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        positional = len(inputs) - len(self.keywords)
        args, kwargs = inputs[:positional], dict(zip(self.keywords, inputs[positional:], strict=True))
        output = call(self.model, *args, **kwargs)
        for head in self.heads:
            output = head(self.model, args, kwargs, output)
        return named_tensors(output)

    def settings(self) -> Settings:
        """The model's own, under this module's names for its parts."""
        names = [name for name, part in self.named_modules() if isinstance(part, QuantLayer) or is_known_layer(part)]
        fused = next(iter(fused_in(self.model).values()), None)
        if fused is None:
            return Settings(frozenset(names), floats=True)
        of_head = [name for name in names if name.startswith("head_modules.")]
        settings = fused.settings.under("model.")
        return replace(settings, layers=settings.layers.union(of_head), floats=True)
