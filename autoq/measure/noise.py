"""The model of timing noise, by which every timing is read and every two are compared.

    a measured time = the model's own time × the machine's drift × jitter + interruptions

Drift is slow, so models that are timed in one round share it, and it cancels in their ratio. Most interruptions are
known, since the system counts how long each thread waits for a core. Any other only adds time, so the rounds in which
both models were quickest are those that had none. Jitter is what then remains. It is taken as log-normal, and its
standard error, as a share of the time, is called a timing's noise.

Noise decides only what is timed further. Plans are ranked by their estimated times alone.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Costs that differ by less than this share are the same. Two copies of one model differ about so much, by where their
# memory lies, so no longer timing would tell such plans apart.
NEGLIGIBLE = 0.015
# To deliver a plan that is slower than another by this share is a mistake that is worth a longer race.
COSTLY = 0.04
# A difference of this many standard errors is settled. Jitter alone gives one in about 1% of comparisons.
SETTLED = 2.5
# The further noise of times from different races, whose entrants left other things in the caches.
BETWEEN_RACES = 0.03
# A call is disturbed if its threads waited for cores for over this share of its time. An idle system takes less.
DISTURBED = 0.03
# A time less its waits is good to about this share, since the caches were emptied meanwhile, and waits may overlap.
SUBTRACTED = 0.2
DRIFT = 0.1  # the noise of a ratio of times from different rounds
LEAST_QUIET = 3  # rounds: the fewest with a median that survives one that is spoilt

_QUIET_SHARE = 1 / 3  # of the rounds count. A neighbour may then spoil the other two thirds, and more for a median.
_AS_QUIET = 1.1  # so do those within this factor of them, in the product of two times: on a quiet machine, nearly all
_MOST_WAIT = 0.99  # of a time. Several threads' waits can add up to more than all of it.
_INTERRUPTED = 1.5  # times a call's fastest run. Clock speed and a shared core explain up to about this much.
_ENOUGH_FOR_QUARTILES = 12
_NORMAL_IQR = 1.349  # in standard deviations
_MEDIAN_ERROR = math.sqrt(math.pi / 2)  # the standard error of a median of normal values, over that of their mean


class Estimate(NamedTuple):
    value: float
    noise: float


def _quiet_count(rounds: int) -> int:
    return min(rounds, max(LEAST_QUIET, math.ceil(rounds * _QUIET_SHARE)))


def usual_time(seconds: np.ndarray) -> float:
    """The median of a call's runs, but for those that were interrupted."""
    return float(np.median(seconds[seconds <= _INTERRUPTED * seconds.min()]))


def quiet_runs(seconds: np.ndarray) -> np.ndarray:
    """The places of a call's quickest runs: a third of those that were not interrupted."""
    uninterrupted = int(np.sum(seconds <= _INTERRUPTED * seconds.min()))
    return np.argsort(seconds)[: max(LEAST_QUIET, _quiet_count(uninterrupted))]


def quiet_time(seconds: np.ndarray) -> float:
    """The median of a call's quickest runs. It is steadier than `usual_time`, and a little lower."""
    return float(np.median(seconds[quiet_runs(seconds)]))


def _deviation(values: np.ndarray) -> float:
    """From the quartiles where there are enough values, since a median's error does not depend on the tails."""
    if len(values) < _ENOUGH_FOR_QUARTILES:
        return float(values.std(ddof=1))
    low, high = np.quantile(values, [0.25, 0.75])
    return float(high - low) / _NORMAL_IQR


def ratio(seconds: np.ndarray, other: np.ndarray) -> Estimate:
    """One call's time over another's, from their times in each round."""
    both = seconds * other
    quiet = both <= _AS_QUIET * np.sort(both)[_quiet_count(len(both)) - 1]
    logs = np.log(seconds[quiet] / other[quiet])
    count = len(logs)
    # A few rounds often understate their own spread. This factor is about what Student's t adds to SETTLED.
    few = 1 + 3 / count
    return Estimate(math.exp(np.median(logs)), few * _MEDIAN_ERROR * _deviation(logs) / math.sqrt(count))


def least_disturbed(waits: np.ndarray) -> np.ndarray:
    """Which times count: the undisturbed, or else those whose waits were subtracted, or else all."""
    return waits <= next((level for level in (DISTURBED, SUBTRACTED) if waits.min() <= level), 1.0)


def _noise_of_waits(waits: np.ndarray) -> float:
    """A time may be too long by all of its wait, which is taken as two standard errors."""
    return 0.0 if waits.min() <= DISTURBED else -math.log(1 - min(float(waits.min()), _MOST_WAIT)) / 2


def ratio_with_cores(seconds: np.ndarray, other: np.ndarray, waits: np.ndarray, other_waits: np.ndarray) -> Estimate:
    """The same for calls that have their cores. `waits` are the shares of their times for which they may not have."""
    counts, other_counts = least_disturbed(waits), least_disturbed(other_waits)
    if (paired := counts & other_counts).sum() >= min(LEAST_QUIET, len(seconds)):
        found = ratio(seconds[paired], other[paired])
    else:
        found = Estimate(usual_time(seconds[counts]) / usual_time(other[other_counts]), DRIFT)
    return Estimate(found.value, math.hypot(found.noise, max(_noise_of_waits(waits), _noise_of_waits(other_waits))))


def pooled(first: Estimate, second: Estimate) -> Estimate:
    """Two estimates of one time, each weighed by its precision."""
    variance = first.noise**2 + second.noise**2
    if not variance:
        return second
    weight = first.noise**2 / variance
    value = first.value ** (1 - weight) * second.value**weight
    return Estimate(value, first.noise * second.noise / math.sqrt(variance))


def median_of(estimates: Sequence[Estimate]) -> float:
    """Each is weighed by its precision. A negligible noise is added to each, so that no one of them decides by luck."""
    values, noises = np.array(sorted(estimates)).T
    weights = np.cumsum(1 / (noises**2 + NEGLIGIBLE**2))
    return float(values[np.searchsorted(weights, weights[-1] / 2)])


def is_settled(first: Estimate, second: Estimate) -> bool:
    """Whether it is known which is the faster, or else that the difference is too small to matter."""
    doubt = SETTLED * math.hypot(first.noise, second.noise)
    return doubt <= max(NEGLIGIBLE, abs(math.log(first.value / second.value)))


def is_costly_doubt(rival: Estimate, leader: Estimate) -> bool:
    """Whether their order is not settled, and the rival could prove faster by a costly share."""
    doubt = SETTLED * math.hypot(rival.noise, leader.noise)
    return not is_settled(rival, leader) and math.log(leader.value / rival.value) + doubt > COSTLY


def may_match(slower: Estimate, faster: Estimate) -> bool:
    """Whether a time could prove as low as one from another race, if the two were timed side by side."""
    doubt = SETTLED * math.hypot(slower.noise, faster.noise, BETWEEN_RACES)
    return math.log(slower.value / faster.value) <= NEGLIGIBLE + doubt
