"""Labels that a metric would not find are an error, before the search."""

import pytest
import small
import torch

import autoq


def tune(form, **settings):
    splits = {name: [form(name, x, y) for x, y in split] for name, split in small.data().items()}
    return small.tuner(**splits, **settings).tune()


@pytest.mark.parametrize("metric", [None, "roc_auc", "r2", "accuracy", autoq.Metric(compute=lambda a, b: 1.0)])
@pytest.mark.parametrize("key", ["label", "target", "y"])
def test_labels_under_another_key_are_named(metric, key):
    with pytest.raises(autoq.InputError, match=f'"{key}" is not read as the labels'):
        tune(lambda _, x, y: {"x": x, key: y}, metric=metric, forward=lambda model, batch: model(batch["x"]))


@pytest.mark.parametrize(
    ("form", "settings", "message"),
    [
        (lambda _, x, y: x, {"metric": "roc_auc"}, '"roc_auc" needs labels'),
        (lambda _, x, y: (x, y + 1), {"metric": "roc_auc"}, "label 4 is not one of the model's classes"),
        (lambda _, x, y: (x, x, y), {"metric": "r2", "forward": lambda m, batch: m(batch[0])}, "a batch's 3 items"),
        (lambda name, x, y: x if name == "holdout" else (x, y), {"metric": "r2"}, "holdout: a batch has no labels"),
        (lambda _, x, y: (x, torch.full_like(y, -100)), {}, "every label is -100"),
    ],
)
def test_labels_that_are_absent_or_of_no_use_are_refused(form, settings, message):
    with pytest.raises(autoq.InputError, match=message):
        tune(form, **settings)
