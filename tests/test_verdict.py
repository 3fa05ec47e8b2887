"""`certified` is given only where the metric saw the damage, on enough rows that nothing had used."""

import re

import pytest
import small
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import nn

import autoq

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("untimed")]
STATIC = [{"mode": "static", "observer": "minmax", "smooth": None}]


def unlabelled(holdout=1000):
    sizes = {"calibration": 128, "validation": 256, "holdout": holdout}
    return {name: list(torch.randn(rows, 16).split(100)) for name, rows in sizes.items()}


def fragile(outputs):
    """Rounding the last layer's input leaves only its one huge feature, which that layer ignores."""
    model = nn.Sequential(nn.Linear(16, 64), nn.Linear(64, outputs, bias=False))
    model[0].bias.data[0], model[1].weight.data[:, 0] = 1e4, 0
    return model


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = small.mlp(), fragile(4)

    def forward(self, x):
        return self.first(x), self.second(x)


@pytest.mark.parametrize(
    "make",
    [lambda: fragile(1).append(nn.Sigmoid()), lambda: fragile(6).append(nn.Sigmoid()), lambda: fragile(1), Two],
    ids=["sigmoid", "multi-label", "one number", "second output"],
)
def test_the_default_metric_sees_damage_to_any_kind_of_head(make):
    assert small.tuner(make(), **unlabelled(), space=STATIC, trials=2).tune().verdict == "missed"


def test_an_output_that_the_metric_does_not_read_is_named_and_nothing_is_certified():
    result = small.tuner(Two(), space=STATIC, trials=2).tune()
    assert result.verdict == "observed" and "output[1]" in repr(result)


def test_a_constant_float_model_gets_a_warning():
    model = small.mlp()
    model[4].bias.data[0] = 1000
    assert any("the same" in note for note in small.tuner(model, trials=2).tune().notes)


def test_rows_that_the_search_used_certify_nothing():
    data = small.data()
    result = small.tuner(validation=data["holdout"], holdout=[(x.clone(), y) for x, y in data["holdout"]]).tune()
    assert result.verdict == "observed" and "also calibration or validation data" in repr(result)
    partly = small.tuner(holdout=data["holdout"] + data["validation"]).tune()
    assert partly.verdict == "certified" and partly.to_dict()["holdout_rows"] == 640


def test_a_holdout_that_an_earlier_study_looked_at_certifies_nothing():
    assert small.tuner(storage="s.journal", trials=3).tune().verdict == "certified"
    again = small.tuner(storage="s.journal", trials=3, space=STATIC).tune()
    assert again.verdict == "observed" and "earlier look" in repr(again)
    fresh = small.tuner(storage="s.journal", trials=3, space=STATIC, holdout=small.labelled(640, 7)).tune()
    assert fresh.verdict == "certified"


def test_copies_of_a_row_and_rows_of_a_group_count_once():
    assert small.tuner(holdout=small.labelled(32, 3) * 20, trials=2).tune().verdict == "observed"
    data = {
        name: [{"input": x, "labels": y, "document": [f"{name} {i}"] * len(y)} for i, (x, y) in enumerate(split)]
        for name, split in small.data().items()
    }
    assert small.tuner(**data, group="document", trials=2).tune().verdict == "observed"


def test_every_message_names_the_same_number_of_rows_and_that_number_certifies():
    result = small.tuner(holdout=small.labelled(64, 3), trials=2).tune()
    [needed] = set(map(int, re.findall(r"(?:at least|About) (\d+)", repr(result))))
    assert needed == result.to_dict()["rows_to_settle"]
    assert small.tuner(holdout=small.labelled(needed, 3), trials=2).tune().verdict == "certified"


def test_a_black_box_says_that_it_never_saw_the_holdout():
    result = small.tuner(metric=autoq.Metric(evaluate=lambda model: 1.0), trials=2).tune()
    assert result.verdict == "observed" and "never saw the holdout" in repr(result)
    assert result.to_dict()["holdout_rows"] == 0


def test_a_scikit_learn_function_gets_the_real_holdout_and_a_bound():
    metric = autoq.Metric(compute=lambda found, wanted: balanced_accuracy_score(wanted, found))
    result = small.tuner(metric=metric, budget=autoq.Budget(absolute=0.3, confidence=0.8), trials=2).tune()
    assert result.verdict == "certified" and result.to_dict()["float_metric"] == 1 and result.drop_bound > 0
    assert "no worst value" in repr(result)


def test_predict_turns_outputs_into_what_compute_takes():
    metric = autoq.Metric(compute=lambda found, wanted: roc_auc_score(wanted == 1, found), predict=lambda y: y[:, 1])
    x, y = map(torch.cat, zip(*(holdout := small.labelled(96, 3)), strict=True))
    result = small.tuner(metric=metric, holdout=holdout, trials=2).tune()
    assert result.to_dict()["float_metric"] == pytest.approx(roc_auc_score(y == 1, small.mlp()(x)[:, 1].detach()))


def test_a_score_outside_its_bounds_is_refused():
    with pytest.raises(autoq.InputError, match="outside its bounds"):
        small.tuner(metric=autoq.Metric(lambda output, target: output[:, 0], bounds=(0, 1))).tune()


def test_batches_of_strings_are_rows_and_answers_may_be_text():
    def forward(model, texts):
        x = torch.tensor([[float(word) for word in text.split()] for text in texts])
        return [f"class {index}" for index in model(x).argmax(1).tolist()]

    def run(data):
        texts = {n: [[" ".join(map(str, row)) for row in x.tolist()] for x, _ in own] for n, own in data.items()}
        return small.tuner(**texts, forward=forward, trials=3).tune().to_dict()

    first, second = run(small.data()), run(small.data() | {"calibration": small.labelled(128, 8)})
    assert (first["verdict"], first["metric_name"], first["holdout_rows"]) == ("certified", "agreement", 640)
    assert first["checksums"]["calibration"] != second["checksums"]["calibration"]
