"""Whether the search picks the layers for 4 bits better than chance does."""

import json
import math
import random
from bisect import bisect_left
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import pandas as pd

from autoq import Plan
from autoq.quant.builder import size_of
from autoq.quant.choice import eight_bit, to_gather
from experiments import setups


def mixed(plan: Plan, small: list[str], picked: list[str]) -> Plan:
    """With `picked` in 4 bits in place of `small`. Each layer keeps its own smoothing."""
    moved = {name: eight_bit(plan[name]) for name in small if name not in picked}
    moved |= {name: replace(plan[small[0]], smooth=plan[name].smooth) for name in picked if name not in small}
    return Plan({**plan, **moved}, plan.options)


def as_much_as(small: list[str], amounts: dict[str, int], seed: int) -> list[str]:
    """Layers drawn at random, until their amounts add up to those of `small`."""
    order = random.Random(seed).sample(list(amounts), len(amounts))
    totals = list(accumulate(amounts[name] for name in order))
    return order[: bisect_left(totals, sum(amounts[name] for name in small)) + 1]


if __name__ == "__main__":
    parser = setups.arguments(__doc__)
    parser.add_argument("run", type=Path, help="the output of a run of experiments/smollm2/config.yaml")
    parser.add_argument("--draws", type=int, default=2)
    args = parser.parse_args()
    stored, front = json.loads((args.run / "plans.json").read_bytes())["plans"], pd.read_csv(args.run / "front.csv")
    with setups.setup_for(setups.config("smollm2", args.data)) as setup:
        builder, plans = (
            setup.builder,
            [Plan.from_dict(stored[str(trial)]) for trial in front.sort_values("size_mb")["trial"]],
        )
        builder.calibrate(setup.splits.calibration, to_gather(choice for plan in plans for choice in plan.values()))
        blocks = [name for name, layer in builder.layers.items() if not any(name in tie for tie in builder.ties)]
        holdout = setup.holdout()
        print("Perplexity and distortion on the holdout, and size.\n")
        print("| Layers in 4 bits | Searched | As many random layers | As many random weights |\n|---|---|---|---|")
        weights = {name: math.prod(builder.layers[name].shape) for name in blocks}

        def figures(plan: Plan) -> str:
            model = builder.build(builder.expand(plan), trial=True)
            score = holdout.score(model)
            return f"{score.drop:+.1%}, {score.distortion:.3f}, {size_of(model) / 1e6:.0f} MB"

        for plan in plans:
            if not 0.1 < len(small := [name for name in blocks if plan[name].weight_bits == 4]) / len(blocks) < 0.97:
                continue
            cells = [f"{len(small)} of {len(blocks)}", figures(plan)]
            for amounts in (dict.fromkeys(blocks, 1), weights):
                draws = [as_much_as(small, amounts, seed) for seed in range(args.draws)]
                cells.append("; ".join(figures(mixed(plan, small, picked)) for picked in draws))
            print(f"| {' | '.join(cells)} |", flush=True)
