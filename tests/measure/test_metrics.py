import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F

import autoq
from autoq.measure.bounds import Paired
from autoq.measure.distortion import Divergence, SquaredError
from autoq.measure.goals import Goal
from autoq.measure.metrics.registry import METRICS
from autoq.measure.reference import Reference
from autoq.measure.splits import Batches, Splits
from autoq.models.batches import tensors_in
from autoq.models.caller import Caller


def value(name, output, batch):
    scoring = METRICS[name]
    return scoring.value(scoring.rows(output, scoring.target(batch, output)).sum(0))


@pytest.mark.parametrize("classes", [2, 5])
def test_classification_metrics_match_scikit_learn(classes):
    logits, labels = torch.randn(200, classes), torch.randint(classes, (200,))
    assert value("accuracy", logits, (None, labels)) == pytest.approx(sk.accuracy_score(labels, logits.argmax(1)))
    expected = sk.f1_score(labels, logits.argmax(1), average="binary" if classes == 2 else "macro")
    assert value("f1", {"loss": torch.ones(()), "logits": logits}, (None, labels)) == pytest.approx(expected)


def test_f1_with_no_disagreement_still_has_doubt():
    rows = METRICS["f1"].rows(torch.randn(100, 3), torch.randint(3, (100,)))
    assert Paired.of(METRICS["f1"], autoq.Budget(absolute=0.01), rows, rows).upper(0.05) > 0.01


def test_regression_metrics():
    output, target = torch.randn(50, 1), torch.randn(50)
    assert value("mse", output, (None, target)) == pytest.approx(F.mse_loss(output[:, 0], target).item())
    assert value("correlation", output, (None, target)) == pytest.approx(
        torch.corrcoef(torch.stack([output[:, 0], target]))[0, 1].item(), abs=1e-6
    )


def test_perplexity_shifts_only_labels_that_are_the_inputs():
    ids, logits = torch.randint(30, (4, 10)), torch.randn(4, 9, 30)
    expected = F.cross_entropy(logits.transpose(1, 2), ids[:, 1:]).exp().item()
    assert value("perplexity", logits, (ids[:, :-1], ids[:, 1:])) == pytest.approx(expected, rel=1e-5)
    assert value("perplexity", F.pad(logits, (0, 0, 0, 1)), {"input_ids": ids}) == pytest.approx(expected, rel=1e-5)


def test_a_label_outside_the_classes_is_refused():
    with pytest.raises(autoq.InputError, match="label 2 is not one of the model's classes"):
        value("accuracy", torch.randn(2, 2), (None, torch.tensor([1, 2])))


def test_scoring_a_language_model_keeps_a_sliver_of_its_logits():
    batches = Batches.read("validation", [torch.randint(5000, (2, 16)) for _ in range(4)])
    model = nn.Sequential(nn.Embedding(5000, 8), nn.Linear(8, 5000))
    reference = Reference("validation", model, batches, Caller(), [Goal("p", METRICS["perplexity"], autoq.Budget())])
    kept = sum(t.untyped_storage().nbytes() for index in range(4) for t in tensors_in(reference._kept[index]))
    assert 0 < kept < 0.03 * 8 * 16 * 5000 * 4
    assert (reference.score(model).drop, reference.score(model).distortion) == (0, 0)


@pytest.mark.parametrize("distortion", [SquaredError(), Divergence()])
def test_a_probe_predicts_the_distortion(distortion):
    output, change, random = torch.randn(3, 4, 20, requires_grad=True), torch.randn(3, 4, 20) * 0.02, torch.Generator()
    moves = [
        (torch.autograd.grad(distortion.probe(output, random)[0], output)[0] * change).sum() ** 2 for _ in range(800)
    ]
    error, _ = distortion.compare(output.detach() + change, distortion.sketch(output.detach()))
    assert torch.stack(moves).mean() == pytest.approx(error, rel=0.15)


def test_large_splits_go_to_disk_and_come_back_whole(monkeypatch):
    monkeypatch.setattr("autoq.measure.splits._IN_MEMORY", 1000)
    given = [({"x": torch.randn(8, 16), "note": "kept"}, torch.arange(8)) for _ in range(5)]
    batches = Batches.read("validation", iter(given))
    assert sum(tensor.nbytes for tensor in tensors_in(batches.shelf._items)) < 1000
    for (inputs, target), (expected, labels) in zip(batches, given, strict=True):
        assert torch.equal(inputs["x"], expected["x"]) and torch.equal(target, labels) and inputs["note"] == "kept"


@pytest.mark.parametrize("size", [40, 30, 7])
def test_a_missing_holdout_is_split_off_validation(size):
    splits = Splits.read([torch.randn(4, 2)], torch.randn(40, 2).split(size), None)
    assert splits.holdout.rows + splits.validation.rows == 40 and splits.holdout.rows >= 10
    assert not splits.searched() & splits.holdout.digests()


def test_a_leaked_row_is_noticed_whatever_its_padding():
    def batch(*rows):
        return {"input_ids": torch.tensor(rows), "attention_mask": (torch.tensor(rows) > 0).long()}

    splits = Splits.read([batch([5, 6, 0])], [batch([7, 7])], [batch([5, 6], [8, 9])])
    assert [digest in splits.searched() for digest in splits.holdout.entries[0].digests] == [True, False]
