"""Whether the search picks the layers for 4 bits better than chance does."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pandas as pd

from autoq import Plan
from autoq.quant.builder import size_of
from autoq.quant.choice import eight_bit, to_gather
from experiments import setups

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
        print("| Layers in 4 bits | Searched | At random |\n|---|---|---|")
        for plan in plans:
            if not 0.1 < len(small := [name for name in blocks if plan[name].weight_bits == 4]) / len(blocks) < 0.97:
                continue
            figures = []
            for draw in range(-1, args.draws):
                picked = small if draw < 0 else random.Random(draw).sample(blocks, len(small))
                # A layer keeps its own smoothing, and its choice altogether if its precision stays.
                moved = {name: eight_bit(plan[name]) for name in small if name not in picked}
                moved |= {
                    name: replace(plan[small[0]], smooth=plan[name].smooth) for name in picked if name not in small
                }
                model = builder.build(builder.expand(Plan({**plan, **moved}, plan.options)), trial=True)
                score = holdout.score(model)
                figures.append(f"{score.drop:+.1%}, {score.distortion:.3f}, {size_of(model) / 1e6:.0f} MB")
            print(f"| {len(small)} of {len(blocks)} | {figures[0]} | {'; '.join(figures[1:])} |", flush=True)
