"""autoq against ONNX Runtime and OpenVINO on vision, audio, text and recurrent models, and where its time goes.

By default the models have random weights, and only speed is compared. With --photos they are trained classifiers,
and each entrant also shows how often it agrees with float.
"""

import argparse
import logging
import random
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import autoq
from autoq.quant import machine
from experiments.zoo import checkpoints, models, steps
from experiments.zoo.peers import Entrant, Peers

_BURST = 0.06  # seconds of calls in a row, so that most find their tool's threads awake and its weights in the cache
_PAUSE = 0.02  # between bursts, for the last tool's threads to stop spinning
_LEAST_ROUNDS = 7
_FAR_BEHIND = 2  # an entrant that takes this many times as long as the best peer is timed only briefly


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.zoo", description=__doc__)
    parser.add_argument("models", nargs="*", help="all of them by default")
    parser.add_argument("--photos", type=Path, help="the folder of the photos and their labels.csv")
    parser.add_argument("--tuned", type=Path, help="with --photos: a folder of runs, each named after its model")
    parser.add_argument("--batch", type=int, default=1, help="with --photos")
    parser.add_argument("--seconds", type=float, default=5, help="of timing for each model; 0 only makes the files")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cache", type=Path, default=Path("out/benchmarks/zoo"), help="the peers' files are kept here")
    return parser.parse_args()


def _is_autoq(title: str) -> bool:
    return title.startswith("autoq")


def _burst(entrant: Entrant, x: Tensor) -> float:
    """The median of its calls' seconds."""
    time.sleep(_PAUSE)
    times: list[float] = []
    while len(times) < 3 or sum(times) < _BURST:
        start = time.perf_counter()
        entrant(x)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def _interleaved(entrants: dict[str, Entrant], x: Tensor, seconds: float, least_rounds: int) -> dict[str, float]:
    """Each round has another order, so that no entrant always follows the same one."""
    times: dict[str, list[float]] = {title: [] for title in entrants}
    order, rounds, end = list(entrants), 0, time.perf_counter() + seconds
    while rounds < least_rounds or time.perf_counter() < end:
        random.Random(rounds).shuffle(order)
        for title in order:
            times[title].append(_burst(entrants[title], x))
        rounds += 1
    return {title: float(np.median(bursts)) * 1e3 for title, bursts in times.items()}


def milliseconds(entrants: dict[str, Entrant], x: Tensor, seconds: float) -> dict[str, float]:
    for entrant in [*entrants.values()] * 3:  # autoq compiles on its first calls
        entrant(x)
    first = _interleaved(entrants, x, 0, 1)
    limit = _FAR_BEHIND * min(ms for title, ms in first.items() if not _is_autoq(title))
    close = {title: entrant for title, entrant in entrants.items() if _is_autoq(title) or first[title] < limit}
    return first | _interleaved(close, x, seconds, _LEAST_ROUNDS)


def race(
    name: str, model: nn.Module, entrants: dict[str, Entrant], x: Tensor, seconds: float, agreements: dict[str, float]
) -> float:
    """Prints the results, and returns the speed of autoq's fastest entrant over the fastest peer's."""
    times = milliseconds(entrants, x, seconds)
    by_speed = sorted(times, key=times.__getitem__)
    best = next(filter(_is_autoq, by_speed))
    peer = next(title for title in by_speed if not _is_autoq(title))
    ratio = times[peer] / times[best]
    caveat = ", which agrees with float more often" if agreements.get(peer, 0) > agreements.get(best, 0) else ""
    print(f"\n{name}: {ratio:.2f}× ({best} against {peer}{caveat})")
    for title, ms in times.items():
        print(f"  {title:24} {ms:8.2f} ms" + (f" {agreements[title]:7.1%}" if agreements else ""))
    print(f"  {steps.described(entrants[best], model, x)}", flush=True)
    return ratio


def with_random_weights(name: str, arguments: argparse.Namespace) -> float:
    model, inputs = models.build(name)
    is_convolutional = models.ZOO[name].is_convolutional
    entrants = Peers(model, inputs, is_convolutional, arguments.cache / name).entrants()
    if not arguments.seconds:
        return np.nan
    for mode in ["static"] if is_convolutional else ["static", "dynamic"]:
        entrants[f"autoq {mode}"] = autoq.quantize(model, autoq.Choice(mode), inputs)
    return race(name, model, entrants, inputs[0], arguments.seconds, {})


def with_trained_weights(name: str, arguments: argparse.Namespace) -> float:
    model = checkpoints.classifier(name)
    calibration = checkpoints.photos(name, arguments.photos, checkpoints.CALIBRATION).split(arguments.batch)
    entrants = Peers(model, calibration, True, arguments.cache / f"{name}-trained-{arguments.batch}").entrants()
    if not arguments.seconds:
        return np.nan
    entrants["autoq static"] = autoq.quantize(model, autoq.Choice("static"), calibration)
    if arguments.tuned:
        entrants["autoq tuned"] = models.FirstOutput(autoq.load(arguments.tuned / name / "model"))

    holdout = checkpoints.photos(name, arguments.photos, checkpoints.HOLDOUT).split(arguments.batch)

    def answers(entrant: Entrant) -> Tensor:
        return torch.cat([entrant(batch).argmax(-1) for batch in holdout])

    expected = answers(model)
    agreements = {title: float((answers(entrant) == expected).float().mean()) for title, entrant in entrants.items()}
    return race(name, model, entrants, holdout[0], arguments.seconds, agreements)


@torch.no_grad()
def main() -> None:
    arguments = _arguments()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(arguments.threads)
    if arguments.photos:
        ratios = [with_trained_weights(name, arguments) for name in arguments.models or checkpoints.CHECKPOINTS]
    else:
        ratios = [with_random_weights(name, arguments) for name in arguments.models or models.ZOO]
    if arguments.seconds:
        print(f"\nGeometric mean of {len(ratios)}: {np.exp(np.log(ratios).mean()):.2f}×, on {machine.cpu()}")


if __name__ == "__main__":
    main()
