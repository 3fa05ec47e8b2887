"""What all rows share is discounted, and each part of an output is judged on its own scale."""

import pytest
import torch
from torch.nn import functional as F

from autoq.measure.distortion import SquaredError
from autoq.measure.metrics.registry import METRICS
from autoq.measure.outputs import Head
from autoq.measure.spread import spreads_of


def score(name, found, expected):
    scoring = METRICS[name].reading(Head(), [(None, expected)])
    return scoring.total(scoring.rows(found, scoring.target(None, expected)))


def detections(axis=2):
    """Boxes in pixels beside the scores of classes, some of them rare."""
    scores = (torch.randn(64, 10, 16) - torch.linspace(0, 12, 16)).sigmoid()
    return torch.cat([640 * torch.rand(64, 10, 4), scores], 2).movedim(2, axis)


def test_a_constant_output_scores_nothing_however_much_the_rows_share():
    expected = 5 * torch.randn(32) + torch.randn(200, 32)
    constant = expected.mean(0).expand_as(expected) + 1e-3
    assert score("cosine", constant, expected) > 0.96
    assert abs(score("centred_cosine", constant, expected)) < 0.05


def test_the_centred_cosine_is_the_cosine_about_the_float_mean():
    expected = 5 + torch.randn(100, 32)
    found, mean = expected + 0.3 * torch.randn(100, 32), expected.mean(0)
    wanted = F.cosine_similarity(found - mean, expected - mean).mean().item()
    assert score("centred_cosine", found, expected) == pytest.approx(wanted)


@pytest.mark.parametrize("axis", [1, 2])
def test_damaged_scores_are_seen_beside_boxes_in_pixels(axis):
    expected = detections(axis)
    found = expected.clone()
    found.narrow(axis, 4, 16).mul_(0.5)
    assert score("cosine", found, expected) > 0.9999 and score("centred_cosine", found, expected) < 0.9
    assert score("centred_cosine", expected * (1 + 1e-3 * torch.randn_like(expected)), expected) > 0.999
    [spread] = spreads_of([[expected]])
    assert [(part.axis, part.places) for part in spread.parts] == [(axis, (0, 1, 2, 3)), (axis, tuple(range(4, 20)))]


def test_distortion_weighs_the_parts_alike():
    expected = torch.randn(500, 8) * torch.tensor([1000.0] * 2 + [1.0] * 6)
    distortion = SquaredError(spreads_of([[expected]]))
    errors = [
        distortion.compare(expected * torch.tensor(factors), distortion.sketch(expected))[0]
        for factors in ([1.1] * 2 + [1.0] * 6, [1.0] * 2 + [1.1] * 6)
    ]
    assert errors[0] == pytest.approx(errors[1], rel=0.05)


def test_an_error_in_a_single_number_is_seen_beside_a_vector():
    expected = torch.randn(100, 8), 50 + torch.randn(100)
    assert score("centred_cosine", (expected[0], expected[1] + 0.5), expected) < 0.9


@pytest.mark.parametrize(
    "make",
    [lambda: (4 * torch.randn(64, 200)).softmax(1), lambda: (torch.randn(64, 200) - torch.linspace(0, 3, 200)).relu()],
    ids=["probabilities", "sparse features"],
)
def test_columns_that_are_seldom_large_make_no_part(make):
    assert spreads_of([[make()]])[0].parts == ()


def test_the_mean_is_over_any_axis_whose_size_varies():
    batches = [3 + torch.randn(8, length, 4) for length in (5, 9)]
    [spread] = spreads_of([tensor] for tensor in batches)
    mean = torch.cat([tensor.flatten(0, 1) for tensor in batches]).mean(0)
    torch.testing.assert_close(spread.centre_for(torch.empty(2, 7, 4)).float(), mean.reshape(1, 1, 4))


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo().min, -1e9])
def test_masked_logits_hide_no_damage(mask):
    ruled_out = torch.rand(100, 16) < 0.3
    expected, found = (torch.randn(100, 16).masked_fill(ruled_out, mask) for _ in range(2))
    assert score("centred_cosine", found, expected) < 0.2 and score("centred_cosine", expected, expected) == 1


def test_an_error_of_numbers_has_a_goal_for_each_scale():
    output = torch.randn(100, 3) * torch.tensor([1e4, 1e4, 2.0])
    labels = output + torch.tensor([100.0, 100.0, 0.5])
    parts = METRICS["mse"].reading(Head(), [(None, output)]).by_part((None, labels))
    errors = {name: scoring.total(scoring.rows(output, labels)) for name, scoring in parts.items()}
    assert errors == pytest.approx({"output[:, 0:2]": 1e4, "output[:, 2]": 0.25}, rel=1e-3)
    assert not METRICS["mse"].reading(Head(), [(None, output[:, :2])]).by_part((None, labels[:, :2]))
