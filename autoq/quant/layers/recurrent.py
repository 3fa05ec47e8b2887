"""LSTM and GRU, with every product in dynamic int8."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from autoq.engine.native.jobs import Fields, Job
from autoq.engine.native.library import NotFinite
from autoq.models.swapped import is_capturing
from autoq.quant.calibration.statistics import Statistics
from autoq.quant.choice import SKIP, Choice, eight_bit
from autoq.quant.kernels import memory
from autoq.quant.kernels.engine import engine
from autoq.quant.layers.base import Layer, LayerHandler, QuantLayer, inherit
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.layers.linear import is_differentiated
from autoq.quant.layers.linear_handler import LinearHandler
from autoq.quant.layers.registry import linear_of

_LINEAR = LinearHandler()

State = list[Tensor]  # the hidden state, and an LSTM's cell


def _parts(layer: Layer) -> dict[str, Layer]:
    """Each weight matrix as a linear layer, under torch's name for it: ih_l0, hh_l0_reverse and so on."""
    parts = {}
    for name, weight in layer.source.named_parameters(recurse=False):
        if name.startswith("weight_"):
            key = name.removeprefix("weight_")
            linear = linear_of(weight, getattr(layer.source, f"bias_{key}", None))
            parts[key] = Layer(key, linear, linear, _LINEAR)
    return parts


def _suits_native_code(x: Tensor) -> bool:
    return memory.has_memory(x) and x.dtype is torch.float32 and x.numel() > 0 and not is_differentiated(x)


class QuantRecurrent(QuantLayer):
    mode: str
    input_size: int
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

    def _step(self, key: str, gates: Tensor, state: State) -> State:
        recurrent = getattr(self, f"hh_{key}")(state[0])
        if self.mode == "GRU":
            split = 2 * self.hidden_size
            reset, keep = (gates[:, :split] + recurrent[:, :split]).sigmoid().chunk(2, 1)
            return [torch.lerp(torch.addcmul(gates[:, split:], reset, recurrent[:, split:]).tanh(), state[0], keep)]
        write, keep, value, read = (gates + recurrent).chunk(4, 1)
        cell = torch.addcmul(keep.sigmoid() * state[1], write.sigmoid(), value.tanh())
        hidden = read.sigmoid() * cell.tanh()
        return [getattr(self, f"hr_{key}")(hidden) if self.proj_size else hidden, cell]

    def _steps_in_torch(self, key: str, gates: Tensor, sizes: list[int], state: State) -> tuple[Tensor, State]:
        order = -1 if key.endswith("reverse") else 1
        outputs = []
        for step_gates in gates.split(sizes)[::order]:
            live = len(step_gates)  # packed sequences are sorted by length, so those still running come first
            if live == len(state[0]):
                state = self._step(key, step_gates, state)
            else:
                new = self._step(key, step_gates, [part[:live] for part in state])
                state = [torch.cat([part, old[live:]]) for part, old in zip(new, state, strict=True)]
            outputs.append(state[0][:live])
        return torch.cat(outputs[::order]), state

    @property
    def steps_natively(self) -> bool:
        """Native code gives each sequence a range of its own, and multiplies on the engine's kernel."""
        native = engine()
        if native is None or not self.choice.per_token:
            return False
        return all(type(part) is Int8Linear and part.kernel == native.name for part in self.children())

    def _step_product(self, name: str) -> Fields:
        part = getattr(self, name)
        codes = {"qmax": part.quantizer.qmax, "symmetric": part.quantizer.symmetric}
        vectors = {"scale": part.scale, "bias": part.offset}
        vectors = {field: memory.vector(values, part.geometry.outputs) for field, values in vectors.items()}
        return {"weights": part.packed.fields, **vectors, **codes}

    def _native_job(self, key: str, gates: Tensor, sizes: list[int], state: State) -> tuple[Job, tuple[Tensor, State]]:
        """The job, and the tensors that it will write."""
        first = [part.contiguous() for part in state]
        last = [torch.empty_like(part, memory_format=torch.contiguous_format) for part in first]
        out = gates.new_empty(len(gates), first[0].shape[1])
        fields = {
            **dict(zip(("first_hidden", "first_cell"), first, strict=False)),
            **dict(zip(("hidden", "cell"), last, strict=False)),
            "kind": self.mode.lower(),
            "steps": len(sizes),
            "sequences": sizes[0],
            "width": self.hidden_size,
            "reverse": key.endswith("reverse"),
            "live": gates.new_tensor(sizes, dtype=torch.int64),
            "recurrent": self._step_product(f"hh_{key}"),
            "projection": self._step_product(f"hr_{key}") if self.proj_size else None,
            "gates": gates.contiguous(),
            "out": out,
        }
        return Job("Recurrence", fields, 4 * gates.numel() * out.shape[1]), (out, last)

    def _depth(self, data: Tensor, sizes: list[int], starts: dict[str, State]) -> list[tuple[Tensor, State]]:
        """The outputs and last state of each direction. `starts` has their first states, by torch's suffix."""
        directions = [(key, getattr(self, f"ih_{key}")(data), sizes, state) for key, state in starts.items()]
        operands = [tensor for _, gates, _, state in directions for tensor in (gates, *state)]
        native = engine()
        if native and not is_capturing() and self.steps_natively and all(map(_suits_native_code, operands)):
            jobs, results = zip(*(self._native_job(*direction) for direction in directions), strict=True)
            with suppress(NotFinite):  # the steps in torch then spread NaN as the float layer does
                native.run_jobs(jobs)
                return list(results)
        return [self._steps_in_torch(*direction) for direction in directions]

    def _check(self, data: Tensor, sizes: list[int], start: State, shapes: list[tuple[int, int, int]]) -> None:
        """Native code trusts these."""
        if is_capturing():
            return
        if data.dim() != 2 or sum(sizes) != len(data) or sizes != sorted(sizes, reverse=True) or sizes[-1] < 0:
            raise RuntimeError(f"an input of {len(data)} rows does not fit its batch sizes, or is not a sequence")
        if (found := [tuple(part.shape) for part in start]) != shapes:
            raise RuntimeError(f"expected a state of the shapes {shapes}, got {found}")

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        packed = isinstance(input, PackedSequence)
        single = not packed and input.dim() == 2
        if packed:
            data, sizes = input.data, input.batch_sizes.tolist()
        else:
            steps = input[:, None] if single else input.transpose(0, 1) if self.batch_first else input
            data, sizes = steps.flatten(0, 1), [steps.shape[1]] * len(steps)
        if not sizes:
            raise RuntimeError("expected a sequence of at least one step")
        suffixes = ["", "_reverse"][: 1 + self.bidirectional]
        widths = [self.hidden_size] if self.mode == "GRU" else [self.proj_size or self.hidden_size, self.hidden_size]
        shapes = [(self.num_layers * len(suffixes), sizes[0], width) for width in widths]
        if hx is None:
            start = [data.new_zeros(shape) for shape in shapes]
        else:
            start = [part[:, None] if single else part for part in ([hx] if self.mode == "GRU" else hx)]
        self._check(data, sizes, start, shapes)
        if packed and input.sorted_indices is not None:
            start = [part[:, input.sorted_indices] for part in start]
        ends: list[State] = []
        for depth in range(self.num_layers):
            starts = {
                f"l{depth}{suffix}": [part[place] for part in start] for place, suffix in enumerate(suffixes, len(ends))
            }
            results = self._depth(data, sizes, starts)
            data = torch.cat([output for output, _ in results], 1)
            ends += [end for _, end in results]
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
        plain = replace(eight_bit(choice), mode="dynamic", smooth=None, rotate=None)
        return _LINEAR.resolve(_parts(layer)["hh_l0"], plain)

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
