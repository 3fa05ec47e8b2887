"""On a model small enough to enumerate, how close `auto` comes to the fastest plan within budget."""

import argparse
import itertools
import warnings

import numpy as np
import torch
from torch import nn

import autoq
from autoq.measure.metrics.registry import scoring_for
from autoq.measure.workload import Timing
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
def main(shares: list[float]) -> None:
    warnings.filterwarnings("ignore", "The holdout's .* rows are too few")  # only the plans are compared here
    torch.manual_seed(0)
    model, splits = network(), [list(torch.randn(rows, WIDTHS[0]).split(64)) for rows in (512, 256, 512)]
    terms = Terms(scoring_for("cosine"), rules=parse_rules(SPACE), latency=autoq.Latency(splits[1][0]))
    setup = Setup(Problem(model, tuple(splits), terms))
    setup.builder.calibrate(setup.splits.calibration, ["minmax"])
    space, holdout = setup.spaces["torch"].choices, setup.holdout()
    plans = [autoq.Plan(dict(zip(space, picks, strict=True))) for picks in itertools.product(*space.values())]
    models = {plan: setup.builder.build(plan, trial=True) for plan in plans}
    drops = {plan: holdout.score(built).drop for plan, built in models.items()}

    def times(chosen: list[nn.Module], rounds: int) -> list[Timing]:
        return setup.workload.race(chosen[0], chosen, 0, (rounds, rounds))[1]

    rough = {plan: timing.value for plan, timing in zip(plans, times(list(models.values()), 5), strict=True)}
    for share in shares:
        limit = float(np.quantile(list(drops.values()), share))
        settings = {"metric": "cosine", "space": SPACE, "latency": terms.latency, "tracking_uri": None}
        result = autoq.Tuner(model, *splits, budget=autoq.Budget(absolute=limit), **settings).tune()
        rivals = sorted((plan for plan in plans if drops[plan] <= limit and plan != result.plan), key=rough.get)[:10]
        # One race finds the best of the rivals and another measures it, so that luck does not count for it.
        best = rivals[np.argmin([timing.value for timing in times([models[plan] for plan in rivals], 40)])]
        mine, theirs = times([setup.builder.build(result.plan, trial=True), models[best]], 200)
        print(
            f"{share:.0%} of {len(plans)} plans keep the budget: {letters(result.plan)} is {result.verdict} after "
            f"{len(result.trials)} trials, at {mine.value / theirs.value:.3f} ± {mine.noise:.3f} of the latency of the "
            f"best other plan, {letters(best)}, whose drop is {drops[best] / limit:.3f} of the budget",
            flush=True,
        )


def letters(plan: autoq.Plan) -> str:
    return "".join({"skip": "f", "static": "S", "dynamic": "D"}[choice.mode] for choice in plan.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shares",
        type=float,
        nargs="*",
        default=[0.1, 0.25, 0.5, 0.75, 0.9],
        help="of the plans, that each budget allows",
    )
    main(parser.parse_args().shares)
