"""Picks the tensors of a graph that are written in int8.

On torch, a layer rounds its input and nothing else. ONNX Runtime's int8 convolution must round its output too, on one
grid for all channels. That is free where every reader would round to the same grid. Elsewhere it adds noise which the
plan never had, so it is done only while all such noise stays small beside the plan's own.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import nn

from autoq.quant.choice import input_qmax
from autoq.quant.layers.int8 import Int8Linear
from autoq.runtimes.onnx.graph import Graph, Site
from autoq.runtimes.onnx.noise import Samples
from autoq.runtimes.onnx.writer import Grid, grid_of, is_pointwise

# Of the variance from rounding the static layers' inputs. Their weights add about as much again, so the plan's error
# grows by about a tenth.
_EXTRA_NOISE = 0.5
_SLIGHT_NOISE = 0.01**2  # outputs that move by 1%. Below it, a plan may take as much noise again as its own.
_PASS = 16  # about the multiplications that take as long as writing a value in float and reading it again


class _Candidate(NamedTuple):
    """A tensor that might be rounded. A sum has the gradient of its term, which `site` writes, but not its values."""

    site: Site | None
    is_sum: bool


class Encoder:
    """For one plan. `range_grid` gives a grid for all of a tensor's values, and `samples` is called only if needed."""

    def __init__(
        self,
        graph: Graph,
        built: Mapping[str, nn.Module],
        options: Mapping[str, bool],
        range_grid: Callable[[str], Grid],
        samples: Callable[[], Samples],
    ) -> None:
        self._graph, self._options, self._range_grid, self._samples = graph, options, range_grid, samples
        self._static = {
            name: layer
            for name, layer in built.items()
            if isinstance(layer, Int8Linear) and layer.choice.mode == "static"
        }
        self._convolutions = [
            site for site in graph.sites if site.layer in self._static and self._static[site.layer].geometry.dims
        ]
        self._wanted: dict[str, list[Grid]] = {}  # by the convolutions that read each tensor as it is
        for site in self._convolutions:
            if self._static[site.layer].factor is None:
                self._wanted.setdefault(site.input, []).append(grid_of(self._static[site.layer]))

    def _pooled(self, name: str) -> str:
        """Rounding and taking a maximum can be done in either order."""
        pool = self._graph.only_reader(name, "MaxPool")
        return pool.output[0] if pool else name

    def _grid(self, name: str) -> Grid:
        wanted = self._wanted.get(self._pooled(name))
        return wanted[0] if wanted else self._range_grid(name)

    def _is_free(self, name: str) -> bool:
        """Whether torch rounds the same values for every reader, as it does for a residual with `int8_residuals`."""
        name = self._pooled(name)
        wanted, readers = self._wanted.get(name, []), self._graph.readers[name]
        if self._options.get("int8_residuals"):
            readers = [node for node in readers if node not in self._graph.residual_adds]
        return len(set(wanted)) == 1 and len(wanted) == len(readers) and name not in self._graph.outputs

    def _own_noise(self) -> float:
        total = 0.0
        for name, layer in self._static.items():
            if sample := self._samples().of(name, "input"):
                assert layer.input_scale is not None and layer.input_zero is not None
                step = layer.input_scale if layer.factor is None else layer.input_scale / layer.factor
                total += sample.noise(step, layer.input_zero, input_qmax(layer.choice))
        return total

    def _saving(self, candidate: _Candidate) -> int:
        """The work that rounding spares for each value, in float multiplications."""
        if candidate.is_sum or candidate.site is None:
            return _PASS
        g = self._static[candidate.site.layer].geometry
        return _PASS if is_pointwise(g) else _PASS + math.prod(g.weight_shape[1:])

    def _noise(self, candidate: _Candidate, grid: Grid) -> float:
        site, is_sum = candidate
        if site is None or (sample := self._samples().of(site.layer, "output")) is None:
            return math.inf
        if site.gain is not None and site.shift is not None:
            sample = sample.through(torch.from_numpy(site.gain), torch.from_numpy(site.shift))
        if is_sum:
            return float(sample.weights.sum()) * grid.scale**2 / 12
        return sample.noise(grid.scale, grid.zero, grid.qmax)

    def _candidates(self, convolutions: bool) -> dict[str, _Candidate]:
        graph = self._graph
        found: dict[str, _Candidate] = {}
        if convolutions:
            found |= {graph.after_relu(site.output): _Candidate(site, False) for site in self._convolutions}
        writes_int8 = bool(found)
        for node in graph.residual_adds if self._options.get("int8_residuals") else ():
            name = graph.after_relu(node.output[0])
            if name not in graph.outputs and (name in self._wanted or writes_int8):
                terms = (site for site in graph.sites if graph.only_reader(site.output, "Add") is node)
                found[name] = _Candidate(next(terms, None), True)
        return found

    def grids(self, convolutions: bool) -> dict[str, Grid]:
        """Of the residual sums and, if asked, of the static convolutions' outputs."""
        candidates = self._candidates(convolutions)
        grids = {name: self._grid(name) for name in candidates}
        doubtful = [name for name in candidates if not self._is_free(name)]
        if self._options.get("int8_outputs") or not doubtful:
            return grids
        noises = {name: self._noise(candidates[name], grids[name]) for name in doubtful}
        own = self._own_noise()
        allowed = max(_EXTRA_NOISE * own, min(own, _SLIGHT_NOISE - own))
        for name in sorted(doubtful, key=lambda name: noises[name] / self._saving(candidates[name])):
            if noises[name] <= allowed:
                allowed -= noises[name]
            else:
                del grids[name]
        return grids
