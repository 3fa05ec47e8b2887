"""LSTM and GRU, with every product in dynamic int8."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from autoq.quant.calibration.statistics import Statistics
from autoq.quant.choice import SKIP, Choice, eight_bit
from autoq.quant.layers.base import Layer, LayerHandler, QuantLayer, inherit
from autoq.quant.layers.linear_handler import LinearHandler
from autoq.quant.layers.registry import linear_of

_LINEAR = LinearHandler()


def _parts(layer: Layer) -> dict[str, Layer]:
    """Each weight matrix as a linear layer, under torch's name for it: ih_l0, hh_l0_reverse and so on."""
    parts = {}
    for name, weight in layer.source.named_parameters(recurse=False):
        if name.startswith("weight_"):
            key = name.removeprefix("weight_")
            linear = linear_of(weight, getattr(layer.source, f"bias_{key}", None))
            parts[key] = Layer(key, linear, linear, _LINEAR)
    return parts


class QuantRecurrent(QuantLayer):
    mode: str
    num_layers: int
    hidden_size: int
    proj_size: int
    batch_first: bool
    bidirectional: bool

    def __getattr__(self, name: str) -> Any:
        kind, _, key = name.partition("_")
        if kind in ("weight", "bias") and key in self.__dict__.get("_modules", {}):
            return getattr(self._modules[key], kind)
        return super().__getattr__(name)

    def flatten_parameters(self) -> None:
        """Models call this for cuDNN's sake; there is nothing to flatten."""

    def _step(self, key: str, gates: Tensor, state: list[Tensor]) -> list[Tensor]:
        recurrent = getattr(self, f"hh_{key}")(state[0])
        if self.mode == "GRU":
            split = 2 * self.hidden_size
            reset, keep = (gates[:, :split] + recurrent[:, :split]).sigmoid().chunk(2, 1)
            return [torch.lerp(torch.addcmul(gates[:, split:], reset, recurrent[:, split:]).tanh(), state[0], keep)]
        write, keep, value, read = (gates + recurrent).chunk(4, 1)
        cell = torch.addcmul(keep.sigmoid() * state[1], write.sigmoid(), value.tanh())
        hidden = read.sigmoid() * cell.tanh()
        return [getattr(self, f"hr_{key}")(hidden) if self.proj_size else hidden, cell]

    def _direction(self, key: str, data: Tensor, sizes: list[int], state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        order = -1 if key.endswith("reverse") else 1
        outputs = []
        for gates in getattr(self, f"ih_{key}")(data).split(sizes)[::order]:
            live = len(gates)  # packed sequences are sorted by length, so those still running come first
            if live == len(state[0]):
                state = self._step(key, gates, state)
            else:
                new = self._step(key, gates, [part[:live] for part in state])
                state = [torch.cat([part, old[live:]]) for part, old in zip(new, state, strict=True)]
            outputs.append(state[0][:live])
        return torch.cat(outputs[::order]), state

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        packed = isinstance(input, PackedSequence)
        single = not packed and input.dim() == 2
        if packed:
            data, sizes = input.data, input.batch_sizes.tolist()
        else:
            steps = input[:, None] if single else input.transpose(0, 1) if self.batch_first else input
            data, sizes = steps.flatten(0, 1), [steps.shape[1]] * len(steps)
        suffixes = ["", "_reverse"][: 1 + self.bidirectional]
        widths = [self.hidden_size] if self.mode == "GRU" else [self.proj_size or self.hidden_size, self.hidden_size]
        if hx is None:
            start = [data.new_zeros(self.num_layers * len(suffixes), sizes[0], width) for width in widths]
        else:
            start = [part[:, None] if single else part for part in ([hx] if self.mode == "GRU" else hx)]
            if packed and input.sorted_indices is not None:
                start = [part[:, input.sorted_indices] for part in start]
        ends: list[list[Tensor]] = []
        for depth in range(self.num_layers):
            outputs = []
            for suffix in suffixes:
                output, end = self._direction(f"l{depth}{suffix}", data, sizes, [part[len(ends)] for part in start])
                outputs.append(output)
                ends.append(end)
            data = torch.cat(outputs, 1)
        final = [torch.stack(parts) for parts in zip(*ends, strict=True)]
        if packed:
            result = input._replace(data=data)
            if input.unsorted_indices is not None:
                final = [part[:, input.unsorted_indices] for part in final]
        elif single:
            result, final = data, [part[:, 0] for part in final]
        else:
            result = data.unflatten(0, (len(sizes), sizes[0]))
            result = result.transpose(0, 1) if self.batch_first else result
        return result, final[0] if self.mode == "GRU" else tuple(final)


class RecurrentHandler(LayerHandler):
    types = (nn.LSTM, nn.GRU)
    modes = ("dynamic",)

    def kernels(self, layer: Layer, choice: Choice) -> list[str]:
        return ["torch"] if choice == SKIP else _LINEAR.kernels(_parts(layer)["hh_l0"], choice)

    def resolve(self, layer: Layer, choice: Choice) -> Choice:
        if choice.mode == "skip":
            return SKIP
        return _LINEAR.resolve(_parts(layer)["hh_l0"], replace(eight_bit(choice), mode="dynamic", smooth=None))

    def blank(self, layer: Layer, choice: Choice, kernel: str | None) -> QuantRecurrent:
        parts = {key: _LINEAR.blank(part, choice, kernel) for key, part in _parts(layer).items()}
        built = QuantRecurrent(choice, parts["hh_l0"].kernel, layer.source.weight_hh_l0.dtype)
        for key, part in parts.items():
            built.add_module(key, part)
        inherit(built, layer.source, [*layer.source._flat_weights_names, "_flat_weights", "_flat_weight_refs"])
        return built

    def fill(self, built: QuantRecurrent, layer: Layer, statistics: Statistics | None, cache: dict[Any, Any]) -> None:
        for key, part in _parts(layer).items():
            _LINEAR.fill(getattr(built, key), part, None, cache.setdefault(key, {}))
