"""On a model small enough to enumerate, how close `auto` comes to the fastest plan within budget."""

import itertools
from functools import partial

import numpy as np
import torch
from torch import nn

import autoq
from autoq.measure.latency import interleave
from autoq.measure.metrics.registry import scoring_for
from autoq.problem import Problem, Terms
from autoq.quant.kernels.registry import safe_range
from autoq.quant.rules import parse_rules
from autoq.search.setup import Setup

WIDTHS = [256, 1024, 384, 768, 1280, 128]
SPACE = [
    {
        "observer": "minmax",
        "per_token": True,
        "reduce_range": safe_range(),
        "smooth": None,
        "mode": ["skip", "static", "dynamic"],
    }
]


def network() -> nn.Module:
    """Each layer's outputs have channels of uneven size, by a different amount, so the layers differ in harm."""
    layers = []
    for (inputs, outputs), unevenness in zip(itertools.pairwise(WIDTHS), [0.2, 1.0, 0.5, 0.8, 0], strict=True):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        nn.init.kaiming_normal_(layers[-2].weight).data.mul_((torch.randn(outputs, 1) * unevenness).exp())
    return nn.Sequential(*layers[:-1]).eval()


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model, splits = network(), [list(torch.randn(rows, WIDTHS[0]).split(64)) for rows in (512, 256, 512)]
    tuner = partial(autoq.Tuner, model, *splits, metric="cosine", space=SPACE, tracking_uri=None)
    setup = Setup(Problem(model, tuple(splits), Terms(scoring_for("cosine"), rules=parse_rules(SPACE))))
    setup.builder.calibrate(setup.splits.calibration, ["minmax"])
    space, holdout = setup.spaces["torch"].choices, setup.holdout()
    plans = [autoq.Plan(dict(zip(space, picks, strict=True))) for picks in itertools.product(*space.values())]
    models = {plan: setup.builder.build(plan) for plan in plans}
    drops = {plan: holdout.score(built).drop for plan, built in models.items()}

    def times(chosen: list[autoq.Plan], rounds: int) -> np.ndarray:
        seconds = interleave([partial(models[plan], setup.workload.example) for plan in chosen], 0, (rounds, rounds))
        return np.median(seconds / np.median(seconds, 0), 1)

    rough = dict(zip(plans, times(plans, 5), strict=True))
    for share in 0.25, 0.5, 0.75:
        limit = float(np.quantile(list(drops.values()), share))
        result = tuner(budget=autoq.Budget(absolute=limit)).tune()
        rivals = sorted((plan for plan in plans if drops[plan] <= limit and plan != result.plan), key=rough.get)[:8]
        # One run finds the best of the rivals and another measures it, so that luck does not count for it.
        best = rivals[times(rivals, 60).argmin()]
        mine, theirs = times([result.plan, best], 400)
        print(
            f"{share:.0%} of {len(plans)} plans keep the budget: {result.verdict} after {len(result.trials)} trials, "
            f"at {mine / theirs:.3f} of the latency of the best other plan, "
            f"whose drop is {drops[best] / limit:.3f} of the budget"
        )


if __name__ == "__main__":
    main()
