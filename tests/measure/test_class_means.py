"""map, miou and dice are the field's, and their bounds hold where classes are rare."""

import contextlib
import io

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import f1_score, jaccard_score
from torch.nn import functional as F

import autoq
from autoq.measure.bounds import Paired
from autoq.measure.metrics import masks
from autoq.measure.metrics.detection import Matches
from autoq.measure.metrics.registry import METRICS
from autoq.measure.rows import with_rows
from autoq.models.batches import column, rows_of

MAP = METRICS["map"]


def scene():
    """Labels and answers in torchvision's layout, with crowds, ties, misses, repeats and classes that never occur."""
    count, extra = torch.randint(4, (2,)).tolist()
    corner = torch.rand(count + extra, 2) * 50
    boxes, classes = torch.cat([corner, corner + 20 + torch.rand(count + extra, 2) * 30], 1), torch.tensor([1, 4, 9, 7])
    labels = torch.cat([classes[torch.randint(3, (count,))], classes[torch.randint(4, (extra,))]])
    picked = torch.randint(max(1, len(boxes)), (2 * len(boxes),))
    scores = torch.rand(len(picked)).round(decimals=1)
    found = {"boxes": boxes[picked] + 2 * torch.randn(len(picked), 4), "labels": labels[picked], "scores": scores}
    return {"boxes": boxes[:count], "labels": labels[:count], "iscrowd": torch.rand(count) < 0.2}, found


def by_pycocotools(scenes):
    def entries(side, field, name):
        return [
            {"image_id": place, "category_id": label, "bbox": [x, y, right - x, bottom - y], "area": 1, name: value}
            for place, pair in enumerate(scenes)
            for (x, y, right, bottom), label, value in zip(
                *(pair[side][key].tolist() for key in ("boxes", "labels", field)), strict=True
            )
        ]

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": place} for place in range(len(scenes))],
        "categories": [{"id": index} for index in range(10)],
        "annotations": [entry | {"id": place} for place, entry in enumerate(entries(0, "iscrowd", "iscrowd"), 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(entries(1, "scores", "score")), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[0]


def test_map_is_that_of_pycocotools_for_all_images_and_for_some():
    scenes = [scene() for _ in range(30)]
    wanted, found = map(list, zip(*scenes, strict=True))
    rows = MAP.rows(found, MAP.target({"labels": wanted}, found))
    assert 0.1 < MAP.total(rows) == pytest.approx(by_pycocotools(scenes), abs=1e-9)
    [half] = MAP.weighted(rows)(np.arange(30)[None] % 2.0)
    assert half == pytest.approx(by_pycocotools(scenes[1::2]), abs=1e-9)


def test_with_no_labels_the_float_model_scores_one_and_needs_a_confident_box():
    found = [scene()[1] for _ in range(10)]
    assert MAP.total(MAP.rows(found, MAP.target({}, found))) == pytest.approx(1)
    unsure = [image | {"scores": image["scores"] / 2} for image in found]
    with pytest.raises(autoq.InputError, match="no object to find"):
        MAP.total(MAP.rows(unsure, MAP.target({}, unsure)))


def test_a_detectors_labels_are_one_row_for_each_image():
    labels = [{"boxes": torch.rand(count, 4)} for count in (5, 0, 3)]
    batch = {"pixel_values": torch.rand(3, 1), "labels": labels}
    assert rows_of(batch) == 3 and [len(row["boxes"]) for row in with_rows(batch, [2, 0])["labels"]] == [3, 5]


@pytest.mark.parametrize("channels", [1, 2, 5])
def test_miou_and_dice_are_those_of_scikit_learn(channels, monkeypatch):
    monkeypatch.setattr(masks, "_MOST_VALUES", 2 * 12 * 16)  # two classes at a time
    logits, classes = torch.randn(6, channels, 3, 4), min(4, max(2, channels))  # the fifth never occurs
    labels = torch.randint(classes, (6, 12, 16)).masked_fill(torch.rand(6, 12, 16) < 0.2, 255)
    resized = F.interpolate(logits, (12, 16), mode="bilinear")
    answers = resized.argmax(1) if channels > 1 else (resized[:, 0] > 0).long()
    pixels = labels[labels != 255].numpy(), answers[labels != 255].numpy()
    expected = {
        "miou": jaccard_score(*pixels, labels=range(classes), average="macro"),
        "dice": f1_score(*pixels, labels=range(classes), average="macro" if classes > 2 else "binary"),
    }
    for name, value in expected.items():
        scoring = METRICS[name]
        assert scoring.total(scoring.rows(logits, scoring.target({"labels": labels}, logits))) == pytest.approx(value)


def sample(name, classes, lost):
    """The rows of a perfect model, and of one that misses the object of each `lost` row."""
    if name == "map":
        hit, none = (Matches(1, np.ones(n), np.ones((1, n), bool), np.zeros((1, n), bool)) for n in (1, 0))
        images = [({label: hit}, {label: none if gone else hit}) for label, gone in zip(classes, lost, strict=True)]
        return [column(side)[:, None] for side in zip(*images, strict=True)]
    wanted = np.eye(classes.max() + 1)[classes]
    return [np.hstack([kept, wanted, kept]) for kept in (wanted, wanted * ~lost[:, None])]


@pytest.mark.parametrize("name", ["map", "miou"])
def test_the_bound_holds_where_most_classes_are_seen_once_or_twice(name):
    """The true drop is 0.3. A plain Bayesian bootstrap's bound is below that a quarter of the time."""
    random, budget, bounds = np.random.default_rng(0), autoq.Budget(absolute=0.3), []
    for _ in range(40):
        rows = sample(name, random.integers(40, size=50), random.random(50) < 0.3)
        bounds.append(Paired.of(METRICS[name], budget, *rows, None).upper(0.05))
    assert np.mean(np.array(bounds) < 0.3) <= 0.05
    assert name == "map" or np.median(bounds) < 0.55  # one image's false boxes could take all of so small a map


@pytest.mark.parametrize("name", ["miou", "dice"])
def test_rows_that_all_agree_certify_only_if_no_class_is_too_rare(name):
    def certifies(classes):
        rows = sample(name, classes, np.zeros(len(classes), bool))
        return Paired.of(METRICS[name], autoq.Budget(absolute=0.03), *rows, None).certifies(0.05)

    assert certifies(np.arange(300) % 3)
    assert not certifies(np.arange(30) % 3) and not certifies(np.minimum(np.arange(300), 2))


@pytest.mark.parametrize("name", ["miou", "dice"])
def test_the_bound_allows_for_an_unseen_image_that_floods_a_small_class(name):
    """If one image in 300 has its mask inverted, over a third of such holdouts show none."""
    scoring, rows = METRICS[name], np.tile([9900.0, 100], (300, 3))
    inverted = np.vstack([[0, 0, 9900, 100, 100, 9900], rows[1:]])
    bound = Paired.of(scoring, autoq.Budget(absolute=0.03), rows, rows.copy()).upper(0.05)
    assert bound > scoring.total(rows) - scoring.total(inverted) > 0.1


def test_the_bound_allows_for_an_unseen_image_full_of_confident_false_boxes():
    def images(objects):
        found = Matches(objects, np.full(objects, 0.9), np.ones((1, objects), bool), np.zeros((1, objects), bool))
        return [{place % 3: found} for place in range(300)]

    def paired(objects):
        rows = column(images(objects))[:, None]
        return Paired.of(MAP, autoq.Budget(absolute=0.1), rows, rows)

    false = Matches(0, np.ones(100), np.zeros((1, 100), bool), np.zeros((1, 100), bool))
    flooded = column([dict.fromkeys(range(3), false), *images(5)])[:, None]
    assert paired(5).upper(0.05) > 1 - MAP.total(flooded) > 0.1
    assert paired(80).certifies(0.05)


def test_black_and_white_masks_are_not_judged_on_their_background_alone():
    logits = torch.randn(2, 1, 4, 4)
    with pytest.raises(autoq.InputError, match="255 may be the object"):
        METRICS["miou"].target({"labels": (logits > 0).to(torch.uint8) * 255}, logits)
