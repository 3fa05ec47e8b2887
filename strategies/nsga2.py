"""Optuna's genetic algorithm for several objectives."""

from optuna.samplers import BaseSampler, NSGAIISampler

from autoq import Search
from autoq_strategies.sampling import Sampled


class Nsga2(Sampled):
    def sampler(self, search: Search) -> BaseSampler:
        # With the default population of 50, a small budget would end within the first generation.
        return NSGAIISampler(seed=search.seed, population_size=min(50, max(4, search.max_trials // 5)))
