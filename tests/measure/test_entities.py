import pytest
import torch
from seqeval.metrics import f1_score
from seqeval.scheme import BILOU

from autoq.measure.metrics.entities import EntityF1, Tags
from autoq.measure.outputs import Head


def spelt(form, places):
    return ["O", *(form.format(place=place, kind=kind) for place in places for kind in ("PER", "NON-LOC"))]


@pytest.mark.parametrize(
    ("classes", "seqevals", "options"),
    [
        *((spelt("{place}-{kind}", places), None, {}) for places in ("BI", "I", "IE", "BIES")),
        (spelt("{place}-{kind}", "BILU"), None, {"mode": "strict", "scheme": BILOU}),
        ([*"OBILU"], None, {"mode": "strict", "scheme": BILOU}),
        ([*"OBI"], None, {}),
        (spelt("{kind}-{place}", "BI"), None, {"suffix": True}),
        (spelt("{place}_{kind}", "bi"), spelt("{place}-{kind}", "BI"), {}),
        (spelt("{place}-{kind}", "BMES"), spelt("{place}-{kind}", "BIES"), {}),
        (spelt("{kind}", "I"), spelt("{place}-{kind}", "I"), {}),
    ],
)
def test_entities_are_seqevals_in_every_scheme(classes, seqevals, options):
    wanted = torch.randint(len(classes), (40, 12))
    found = wanted.where(torch.rand(40, 12) < 0.8, torch.randint(len(classes), (40, 12)))
    metric = EntityF1().reading(Head(classes=tuple(classes)))
    tags = [[[(seqevals or classes)[index] for index in row] for row in side] for side in (wanted, found)]
    assert metric.total(metric.rows(torch.eye(len(classes))[found], wanted)) == pytest.approx(
        f1_score(*tags, **options)
    )
    assert metric.blind_spot() is None


def test_a_part_of_speech_is_of_one_word():
    assert Tags(["NOUN", "X"]).entities([0, 0, 1]) == [("NOUN", 0, 0), ("NOUN", 1, 1), ("X", 2, 2)]


def test_tags_without_names_certify_nothing():
    assert "no names" in EntityF1().reading(Head(classes=("LABEL_0", "LABEL_1"))).blind_spot()
