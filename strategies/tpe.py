"""Optuna's tree-structured Parzen estimator."""

from optuna.samplers import BaseSampler, TPESampler

from autoq import Search
from autoq_strategies.sampling import Sampled


class Tpe(Sampled):
    def sampler(self, search: Search) -> BaseSampler:
        # The default of 10 random first trials would use up a small budget.
        return TPESampler(seed=search.seed, n_startup_trials=min(10, max(4, search.max_trials // 5)))
