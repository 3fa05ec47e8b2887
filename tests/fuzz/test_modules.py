"""The fuzzer's quick run. `make fuzz` is the long one."""

import pytest
import torch

from autoq.quant.kernels.engine import engine
from tests.fuzz.generator import ENTRIES, fits
from tests.fuzz.runs import Tally, explanation, verdict_on

SEEDS_PER_TEST = 90


@pytest.mark.skipif(engine() is None, reason="no engine")
@pytest.mark.parametrize("start", range(0, 4 * SEEDS_PER_TEST, SEEDS_PER_TEST))
def test_random_modules_are_the_same_fused_and_unfused(start):
    tally = Tally()
    for seed in range(start, start + SEEDS_PER_TEST):
        tally.add(*verdict_on(seed))
    if tally.failed_seeds:
        pytest.fail(f"{tally}\n\n{explanation(tally.failed_seeds[0])}", pytrace=False)
    assert tally.fused_enough, tally


@torch.no_grad()
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_every_entry_is_one_that_a_module_can_hold():
    """An entry with a slip in it would raise on every tensor, and so be left out unnoticed."""
    assert [entry for _, entry in ENTRIES if not any(fits(entry, seed) for seed in range(30))] == []
