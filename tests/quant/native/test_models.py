"""Whole models on every instruction set."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from quant.architectures import architecture
from quant.programs import steps_of, unfused

import autoq
from autoq.measure.latency import threads
from autoq.models.batches import relative_error


@pytest.mark.parametrize("name", ["bert", "llama", "vit", "resnet", "mobilenet_v2"])
@torch.no_grad()
def test_any_number_of_threads_and_callers_get_the_same_answers(engine, name):
    model, batch = architecture(name)
    quantized = autoq.quantize(model, autoq.Choice("static", "minmax"), [batch(8, 9) for _ in range(3)])
    batches = [batch(rows, length) for rows, length in ((5, 9), (1, 30), (13, 17), (2, 4))]
    expected = [quantized(**inputs).logits for inputs in batches]
    assert steps_of(quantized)
    exact, stepwise = model(**batches[2]).logits, unfused(quantized, **batches[2]).logits
    assert relative_error(expected[2], exact) < 2 * relative_error(stepwise, exact)
    for count in 2, 7, 64:
        with threads(count):
            assert all(quantized(**inputs).logits.equal(y) for inputs, y in zip(batches, expected, strict=True))
    with threads(2), ThreadPoolExecutor(4) as pool:
        answers = pool.map(
            torch.no_grad()(lambda i: quantized(**batches[i % 4]).logits.equal(expected[i % 4])), range(24)
        )
        assert all(answers)
