"""The per-layer profile: what each choice costs and harms, measured on demand and kept in the study."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import pandas as pd

from autoq.measure.distortion import Distortion
from autoq.measure.workload import Workload
from autoq.quant.builder import Builder
from autoq.quant.choice import SKIP, Plan
from autoq.quant.ties import lends_codes
from autoq.runtimes.base import Runtime
from autoq.search.listener import Listener
from autoq.search.profile.layer_times import Share, Times, shares, time_layers, time_of
from autoq.search.profile.sensitivity import WEIGHTS_ALONE, Harm, measure_harm
from autoq.search.space import Space

COLUMNS = ["runtime", "layer", "type", "choice", "kernel", "distortion", "measured", "weights_distortion"]
COLUMNS += ["latency_ms", "saved_ms", "size_mb", "cost"]
_SIZE_WORTH = 0.03  # saving all of a model's bytes is worth this share of its time: enough to break ties


@dataclass
class Profiler:
    runtimes: Mapping[str, Runtime]
    spaces: Mapping[str, Space]
    workload: Workload
    batches: Iterable[Any]  # not the calibration's, on which GPTQ and smoothing look better than they are
    distortion: Distortion
    by_size: bool  # that, and not latency, is the cost
    once: Callable[[str, Callable[[], Any]], Any]  # measures under a key, unless the study has it
    listener: Listener
    _times: dict[str, Times] = field(default_factory=dict)
    _tables: dict[str, pd.DataFrame] = field(default_factory=dict)

    @property
    def _builder(self) -> Builder:
        return next(iter(self.runtimes.values())).builder

    def times(self, runtime: str) -> Times:
        def measure() -> Times:
            self.listener.phase(f"Timing each layer on {runtime}")
            return time_layers(self.runtimes[runtime], self.spaces[runtime], self.workload)

        if runtime not in self._times:
            self._times[runtime] = self.once(f"times {runtime}", measure)
        return self._times[runtime]

    @cached_property
    def shares(self) -> dict[str, Share]:
        found = self.once("shares", lambda: {n: asdict(s) for n, s in shares(self._builder, self.workload).items()})
        return {name: Share(**values) for name, values in found.items()}

    @cached_property
    def _harm(self) -> Harm:
        def measure() -> tuple[Harm, str | None]:
            self.listener.phase("Profiling each layer's choices")
            spaces = [space.choices for space in self.spaces.values()]
            every = {name: list(dict.fromkeys(c for space in spaces for c in space[name])) for name in spaces[0]}
            return measure_harm(self._builder, every, self.batches, self.distortion)

        harm, failure = self.once("harm", measure)
        if failure:
            self.listener.note(f"With no gradients, the profile ranks choices by each layer's own error ({failure}).")
        return harm

    def table(self, runtime: str, ms_per_mb: float) -> pd.DataFrame:
        """`ms_per_mb` is the float model's time over its size."""
        if runtime not in self._tables:
            rows, times, harms = [], self.times(runtime), self._shared(runtime)
            for name, choices in self.spaces[runtime].choices.items():
                float_ms, _ = times[name].get("skip", (0.0, ""))
                by_weights, *_ = harms[name].get(WEIGHTS_ALONE, (math.nan,))
                for choice in choices:
                    distortion, measured, size = harms[name][str(choice)]
                    (ms, kernel), mb = time_of(times[name], choice) or (0.0, ""), size / 1e6
                    what = {
                        "runtime": runtime,
                        "layer": name,
                        "type": self._builder.layers[name].type,
                        "choice": choice,
                    }
                    harm = {"kernel": kernel, "distortion": distortion, "measured": measured}
                    harm["weights_distortion"] = by_weights
                    cost = mb if self.by_size else ms + _SIZE_WORTH * ms_per_mb * mb
                    rows.append(
                        what | harm | {"latency_ms": ms, "saved_ms": float_ms - ms, "size_mb": mb, "cost": cost}
                    )
            self._tables[runtime] = self._by_token(runtime, pd.DataFrame(rows, columns=COLUMNS))
        return self._tables[runtime]

    def _shared(self, runtime: str) -> Harm:
        """A table that takes a linear layer's codes has no size of its own. Its distortion is then the layer's too."""
        harms, space = {name: dict(own) for name, own in self._harm.items()}, self.spaces[runtime].choices
        for table, head in self.runtimes[runtime].followers().items():
            own = {c.weight_bits: self._harm[table][str(c)] for c in space[table] if c != SKIP}
            if not (own and any(map(lends_codes, space[head]))):
                continue
            least, largest = min(figures[0] for figures in own.values()), max(figures[2] for figures in own.values())
            harms[table] |= {str(c): (*self._harm[table][str(c)][:2], 0) for c in space[table] if c != SKIP}
            for choice in space[head]:
                distortion, measured, size = harms[head][str(choice)]
                if lends_codes(choice) and choice.weight_bits in own:
                    harms[head][str(choice)] = distortion + own[choice.weight_bits][0] - least, measured, size
                else:
                    harms[head][str(choice)] = distortion, measured, size + largest
        return harms

    def _by_token(self, runtime: str, table: pd.DataFrame) -> pd.DataFrame:
        """Divides each latency between the first token and each later one."""
        if (later := (self.workload.caller.new_tokens or 1) - 1) < 1:
            return table
        measure = partial(time_layers, self.runtimes[runtime], self.spaces[runtime], self.workload.cut_to(1))
        times = self.once(f"first token {runtime}", measure)
        first = [(time_of(times[row.layer], row.choice) or (0.0,))[0] for row in table.itertuples()]
        return table.assign(first_token_ms=first, token_ms=(table["latency_ms"] - first).clip(lower=0) / later)

    def complete(self, runtime: str, plan: Plan) -> Plan:
        """Adds the kernel that timed fastest for each layer, and the reason for each layer in float."""
        times, kernels, reasons = self.times(runtime), {}, {}
        for name, choice in plan.items():
            if timed := time_of(times[name], choice):
                kernels[name] = timed[1]
            if choice == SKIP:
                reasons[name] = self.spaces[runtime].reasons.get(name, "the plan leaves it so")
        return replace(plan, kernels=kernels, reasons=reasons)
