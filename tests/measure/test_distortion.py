import pytest
import torch

from autoq.measure.distortion import Divergence, SquaredError
from autoq.models.padding import answered_tokens

MASK = torch.tensor([[1, 1, 1], [1, 0, 0]])
TOKENS = answered_tokens({"attention_mask": MASK}, has_decoder=False)


@pytest.mark.parametrize("distortion", [SquaredError(), Divergence()], ids=["squared", "divergence"])
def test_outputs_at_padding_do_not_count(distortion):
    expected = torch.randn(2, 3, 40)
    found = (
        expected + 0.1 * torch.randn(2, 3, 40) + 50 * torch.randn(2, 3, 40) * (1 - MASK[..., None])
    ).requires_grad_()
    unpadded = distortion.compare(found.detach()[MASK == 1][None], distortion.sketch(expected[MASK == 1][None]))
    assert distortion.compare(found.detach(), distortion.sketch(expected, TOKENS)) == pytest.approx(unpadded)
    projection, _ = distortion.probe(found, torch.Generator().manual_seed(0), TOKENS)
    assert torch.equal(torch.autograd.grad(projection, found)[0].any(-1), MASK == 1)


def test_a_matrix_has_tokens_only_if_it_marks_a_span():
    distortion, ones = SquaredError(), torch.ones(2, 3)
    for name, counted in ("logits", 6), ("start_logits", 4):
        assert distortion.compare({name: 2 * ones}, distortion.sketch({name: ones}, TOKENS)) == (counted, counted)


def test_a_decoders_outputs_go_by_its_labels():
    batch = {"attention_mask": MASK, "labels": torch.tensor([[5, -100, -100], [5, 6, 7]])}
    assert answered_tokens(batch, has_decoder=True).real.sum(1).tolist() == [1, 3]
