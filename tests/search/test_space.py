import pytest
import small
import torch
from torch import nn

import autoq
from autoq.models.caller import Caller
from autoq.quant.builder import Builder
from autoq.quant.rules import parse_rules
from autoq.runtimes.eager import Torch
from autoq.search.space import Space, closest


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


def mobile():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 32, 1))


def test_convolutions_are_offered_smoothing_and_a_depthwise_one_its_own_ranges():
    stem, depthwise, pointwise = (
        {(c.per_channel, c.smooth, c.rounding) for c in choices if c.mode == "static"}
        for choices in space(mobile()).choices.values()
    )
    assert stem == {(True, smooth, "gptq") for smooth in (None, 0.5, 0.75)}
    assert depthwise == {("inputs", None, "gptq")}
    assert pointwise == {(True, smooth, None) for smooth in (None, 0.5, 0.75)}


def test_a_recipe_takes_a_range_for_each_channel_before_its_observer():
    choices = space(mobile(), {"per_channel": [False, True, "inputs"]}).choices
    assert [closest(own, autoq.Choice("static", "histogram")).per_channel for own in choices.values()] == [
        True,
        "inputs",
        True,
    ]
    assert closest(choices["1"], autoq.Choice("static", "histogram", per_channel=True)).observer == "histogram"


def test_only_a_layer_with_huge_channels_is_offered_smoothing_by_share():
    builder, x = Builder(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)), Caller()), torch.randn(256, 64)
    x[:, 0] *= 100
    builder.calibrate([x], [])

    def by_share(*rules):
        found = Space.of(Torch(builder), parse_rules(rules)).choices
        return [name for name, choices in found.items() if any(choice.smooth_by for choice in choices)]

    assert by_share() == ["0"]
    assert by_share({"smooth": 0.5}) == []


def test_products_are_gathered_only_for_the_layers_that_may_use_gptq():
    builder = Builder(mobile(), Caller())
    builder.calibrate([torch.randn(2, 3, 8, 8)], Space.of(Torch(builder), []).to_gather())
    statistics = builder.calibration.statistics
    assert [statistics[name].covariance().shape for name in "01"] == [(1, 27, 27), (16, 9, 9)]
    with pytest.raises(AssertionError):
        statistics["2"].covariance()


def test_where_one_layer_has_massive_values_all_that_can_are_offered_a_rotation():
    model, x = (
        nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 40), nn.Linear(40, 8)),
        torch.randn(99, 64),
    )
    x[0, 0] = 1e4
    builder = Builder(model, Caller())
    builder.calibrate([x], [])

    def rotated(*rules):
        found = Space.of(Torch(builder), parse_rules(rules)).choices
        return {name: {c.smooth for c in own if c.rotate} for name, own in found.items() if any(c.rotate for c in own)}

    assert rotated() == {"0": {0.5}, "2": {0.5}}
    assert rotated({"rotate": False}) == {}
    assert rotated({"layers": "2", "rotate": True}) == {"0": {0.5}, "2": {None, 0.5}}
    low_bit = Space.of(Torch(builder), parse_rules([{"mode": "dynamic", "weight_bits": 5}])).choices
    assert {(c.smooth, c.rotate, c.rounding) for c in low_bit["0"]} == {(None, None, "gptq"), (0.5, True, "gptq")}
    assert {(c.smooth, c.rotate) for c in low_bit["3"]} == {(None, None), (0.5, None)}


@pytest.mark.parametrize(
    ("width", "ratio", "remedy"), [(64, 300, (True, None)), (72, 300, (None, "gptq")), (64, 3000, (True, "gptq"))]
)
def test_where_calibration_finds_massive_values_a_search_rotates_or_rounds_by_gptq(untimed, width, ratio, remedy):
    splits = {name: [torch.randn(64, width)] for name in ("calibration", "validation", "holdout")}
    for [x] in splits.values():
        x[:, 0] *= ratio
    model = nn.Sequential(nn.Linear(width, 8))
    model[0].weight.data[:, 0] /= ratio
    result = small.tuner(model, metric="cosine", space=[{"mode": ["skip", "dynamic"]}], trials=4, **splits).tune()
    assert ("uniform rotated" in list(result.trials["origin"])) == bool(remedy[0])
    choice = result.plan["0"]
    assert (choice.smooth_by, choice.rotate, choice.rounding) == ("share", *remedy)
