"""Whether the search picks each layer's width better than chance does."""

import json
import math
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pandas as pd

from autoq import Plan
from autoq.quant.builder import size_of
from autoq.quant.choice import to_gather
from experiments import setups


def shuffled(plan: Plan, weights: dict[str, int], seed: int) -> Plan:
    """About as many weights in each width, but in layers drawn at random. A layer keeps its own smoothing."""
    donors = iter(sorted(weights, key=lambda name: plan[name].weight_bits or 8))
    choices, room = dict(plan), 0
    for name in random.Random(seed).sample(list(weights), len(weights)):
        room -= weights[name]
        while room < 0:
            donor = next(donors)
            room += weights[donor]
        given = plan[donor]
        choices[name] = replace(
            plan[name], weight_bits=given.weight_bits, group_size=given.group_size, rounding=given.rounding
        )
    return Plan(choices, plan.options)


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
        print("| Layers in 4, 5 and 8 bits | Searched | At random |\n|---|---|---|")
        weights = {name: math.prod(builder.layers[name].shape) for name in blocks}

        def figures(plan: Plan) -> str:
            model = builder.build(builder.expand(plan), trial=True)
            score = holdout.score(model)
            return f"{score.drop:+.1%}, {score.distortion:.3f}, {size_of(model) / 1e6:.0f} MB"

        for plan in plans:
            counts = Counter(plan[name].weight_bits or 8 for name in blocks)
            if max(counts.values()) > 0.97 * len(blocks):  # there is next to nothing to shuffle
                continue
            drawn = "; ".join(figures(shuffled(plan, weights, seed)) for seed in range(args.draws))
            print(f"| {counts[4]}, {counts[5]}, {counts[8]} | {figures(plan)} | {drawn} |", flush=True)
