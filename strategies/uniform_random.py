"""Plans drawn at random."""

from optuna.samplers import BaseSampler, RandomSampler

from autoq import Search
from autoq_strategies.sampling import Sampled


class Random(Sampled):
    def sampler(self, search: Search) -> BaseSampler:
        return RandomSampler(search.seed)
