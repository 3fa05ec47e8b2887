"""The torch runtime: the user's own model, with its layers swapped."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn

from autoq.quant.builder import size_of
from autoq.quant.choice import SKIP, Choice, Plan
from autoq.quant.kernels import registry as kernels
from autoq.quant.kernels.engine import engine
from autoq.quant.layers.base import Layer
from autoq.quant.layers.linear import QuantLinear
from autoq.runtimes.base import Runtime


class Torch(Runtime):
    name = "torch"
    fuses = generates = True

    def start(self, calibration: Iterable[Any], example: Any) -> None:
        if self.builder.calibration.residual_readers:
            self.options["int8_residuals"] = True
        if self.builder.calibration.attends and engine():
            self.options["int8_attention"] = False
        if self.followers():
            self.options["shared_tables"] = True

    def add_generation_options(self) -> None:
        if self.builder.calibration.attends and engine():
            self.options["int8_cache"] = False

    def followers(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for names in self.builder.ties:
            heads = [name for name in names if isinstance(self.builder.layers[name].source, nn.Linear)]
            found |= {name: heads[0] for name in names if heads and name not in heads}
        return found

    def offers(self, layer: Layer, choice: Choice) -> bool:
        return True

    def ranges(self) -> list[bool | str]:
        # Full range is exact here on any CPU. Without VNNI it is slower, and worth that for some layers.
        return ["weights", True, False] if kernels.safe_range() else [False]

    def kernels(self, layer: Layer, choice: Choice, fused: bool) -> list[str]:
        found = layer.handler.kernels(layer, choice) if layer.handler else ["torch"]
        if not (fused and (library := engine())):
            return found
        # A program has a float multiply of its own. oneDNN can beat its int8 one only with VNNI or AMX.
        rival = choice != SKIP and not (found[0] == library.name and kernels.safe_range())
        return found[:1] + [kernel for kernel in found[1:] if kernel == "onednn" and rival]

    def layer_call(self, name: str, choice: Choice, kernel: str, args: tuple, kwargs: dict) -> Callable[[], Any]:
        built = self.builder.layer(name, choice, kernel)
        if isinstance(built, QuantLinear) and built.geometry.dims and self.builder.calibration.channels_last:
            built.channels_last = True
            args = tuple(x.movedim(1, -1).contiguous().movedim(-1, 1) for x in args)
        return partial(built.forward, *args, **kwargs)

    def build(self, plan: Plan) -> nn.Module:
        return self.builder.build(plan, trial=True)

    def deliver(self, plan: Plan) -> nn.Module:
        return self.builder.build(plan)

    def size(self, model: nn.Module) -> int:
        return size_of(model)
