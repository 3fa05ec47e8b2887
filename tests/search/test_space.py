import pytest
import small
from torch import nn

import autoq
from autoq.models.caller import Caller
from autoq.quant.builder import Builder
from autoq.quant.rules import parse_rules
from autoq.runtimes.eager import Torch
from autoq.search.space import Space


def space(model, *rules):
    return Space.of(Torch(Builder(model, Caller())), parse_rules(rules), False, False)


def test_later_rules_override_earlier_ones():
    recipe = {"mode": "static", "observer": "histogram", "reduce_range": False, "smooth": "none"}
    found = space(
        small.bert(3),
        {"mode": "skip"},
        {"layers": "*.intermediate.dense", "type": "Linear", **recipe},
        {"layers": "bert.encoder.layer.0", "mode": "skip"},
    )
    pinned = (autoq.Choice("static", "histogram", False, False, True),)
    assert {n: c for n, c in found.choices.items() if c[0].mode != "skip"} == {
        f"bert.encoder.layer.{i}.intermediate.dense": pinned for i in (1, 2)
    }
    assert found.reasons["bert.encoder.layer.0.intermediate.dense"] == "space[2] skips it"


def test_a_rule_can_skip_a_type():
    assert len(space(small.bert(), {"type": "Embedding", "mode": "skip"}).reasons) == 3
    assert len(space(nn.TransformerEncoderLayer(8, 2), {"type": "MultiheadAttention", "mode": "skip"}).reasons) == 4


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"layers": "clasifier"}, r'space\[0\].layers: "clasifier" matches no layer; nearest: "classifier"'),
        ({"type": "Liner"}, 'nearest: "Linear"'),
        ({"obsever": "minmax"}, 'nearest: "observer"'),
        ({"mode": "int8"}, r"space\[0\].mode: 'int8' is not one of"),
        ({"smooth": []}, "empty"),
    ],
)
def test_a_bad_rule_is_named(rule, message):
    with pytest.raises(autoq.InputError, match=message):
        space(small.bert(), rule)
