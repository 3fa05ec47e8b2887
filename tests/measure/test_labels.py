"""Labels that a metric would not find are an error, before the search."""

import pytest
import small
import torch

import autoq
from autoq.measure.metrics.registry import scoring_for
from autoq.models.caller import Caller
from autoq.problem import Problem, Terms
from autoq.search.setup import Setup


def tune(form, **settings):
    splits = {name: [form(name, x, y) for x, y in split] for name, split in small.data().items()}
    return small.tuner(**splits, **settings).tune()


@pytest.mark.parametrize("metric", [None, "roc_auc", "r2", "accuracy", autoq.Metric(compute=lambda a, b: 1.0)])
@pytest.mark.parametrize("key", ["label_ids", "target", "y"])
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


class Conditioned(torch.nn.Linear):
    def forward(self, input, label):
        return super().forward(input) + label[:, None]


def float_metric(model, batches, metric, forward=None):
    terms = Terms(scoring_for(metric), caller=Caller(forward))
    return Setup(Problem(model, (batches, batches, batches), terms)).validation.metric


@torch.no_grad()
@pytest.mark.parametrize("forward", [None, lambda model, batch: model(batch["input"] + 0 * batch["label"][:, None])])
def test_a_dict_batch_may_have_its_labels_under_label(forward):
    model, x, y = torch.nn.Linear(4, 3), torch.randn(40, 4), torch.randint(3, (40,))
    expected = (model(x).argmax(1) == y).double().mean()
    assert float_metric(model, [{"input": x, "label": y}], "accuracy", forward) == pytest.approx(expected)


def test_a_model_that_takes_a_label_is_still_given_it():
    batches = [{"input": torch.randn(8, 4), "label": torch.ones(8)}]
    assert float_metric(Conditioned(4, 3), batches, "cosine") == 1


@torch.no_grad()
def test_a_metric_against_float_gets_the_float_output_though_there_are_labels():
    model, other, x = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3), torch.randn(40, 4)
    batches = [(x, torch.zeros(40, dtype=torch.long))]
    distance = autoq.Metric(lambda output, target: target.sub_(output).norm(dim=1), None, False, against="float")
    same = autoq.Metric(compute=lambda found, wanted: (found == wanted).mean(), against="float")
    expected = (model(x) - other(x)).norm(dim=1).mean(), (model(x).argmax(1) == other(x).argmax(1)).double().mean()
    for metric, value in zip((distance, same), expected, strict=True):
        terms = Terms(scoring_for(metric), autoq.Budget(absolute=1))
        reference = Setup(Problem(model, (batches, batches, batches), terms)).validation
        assert [reference.score(other).metric for _ in range(2)] == pytest.approx([float(value)] * 2)
