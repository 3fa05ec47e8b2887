"""A bias is corrected only where that helps rows that the correction was not taken from."""

import torch
from torch import nn

import autoq
from autoq.models.batches import relative_error
from autoq.quant.calibration.correction import confirmed_mean


def test_a_mean_is_kept_where_the_folds_agree():
    errors = torch.tensor([[1.0, 5.0, 9.0], [1.2, -4.0, 0.0], [0.8, 3.0, 0.0], [1.0, -3.0, 0.0]])
    assert confirmed_mean(errors * 10, torch.full((4,), 10.0)).tolist() == [1.0, 0.0, 0.0]


def test_one_row_confirms_nothing():
    assert confirmed_mean(torch.tensor([[3.0], [0.0]]), torch.tensor([1.0, 0.0])).tolist() == [0.0]


def test_a_drift_that_every_row_shares_is_cancelled():
    layer, (seen, unseen) = nn.Linear(64, 32), 5 + torch.randn(2, 16, 8, 64)
    plain, corrected = (autoq.quantize(layer, autoq.Choice("weight_only"), batches) for batches in (None, [seen]))
    assert relative_error(corrected(unseen), layer(unseen)) < relative_error(plain(unseen), layer(unseen)) / 3


def test_a_dynamic_layers_rounding_is_not_taken_for_a_shift():
    """The weights are whole steps, so all that calibration could add is the noise of its sample."""
    layer, (seen, unseen) = nn.Linear(256, 256), torch.randn(2, 16, 4, 256)
    layer.weight.data = torch.eye(256) * 127
    choice = autoq.Choice("dynamic", reduce_range=False)
    plain, calibrated = (autoq.quantize(layer, choice, batches, fuse=False) for batches in (None, [seen]))
    assert relative_error(calibrated(unseen), layer(unseen)) <= relative_error(plain(unseen), layer(unseen))


def test_a_huge_first_token_does_not_shift_the_others():
    layer, (seen, unseen) = nn.Linear(64, 32), torch.randn(2, 32, 24, 64)
    seen[:, 0, 3] = 5000
    for choice in autoq.Choice("dynamic"), autoq.Choice("weight_only"):
        plain, corrected = (autoq.quantize(layer, choice, batches) for batches in (None, [seen]))
        errors = [relative_error(model(unseen), layer(unseen)) for model in (plain, corrected)]
        assert errors[1] < 1.1 * errors[0]


def test_noise_in_the_sample_does_not_add_up_over_an_image():
    """Rounding errors cancel in a mean over pixels. An error in the bias does not."""
    layer, (seen, unseen) = nn.Conv2d(8, 8, 1), torch.rand(2, 8, 8, 128, 128)
    layer.weight.data = torch.eye(8)[..., None, None]
    model = autoq.quantize(layer, autoq.Choice("static", "minmax", reduce_range=False), [seen], fuse=False)
    step = 1 / 255
    assert (model(unseen) - layer(unseen)).mean((2, 3)).square().mean().sqrt() < step / 200


def test_a_flat_background_that_rounds_one_way_is_corrected():
    layer, (seen, unseen) = nn.Conv2d(4, 8, 3), torch.full((2, 8, 4, 16, 16), 0.4)
    seen[:, :, 0, 0] = 255  # so the step is 1, and the background rounds to 0
    model = autoq.quantize(layer, autoq.Choice("static", "minmax", reduce_range=False), [seen], fuse=False)
    assert (model(unseen) - layer(unseen)).abs().max() < 0.01
