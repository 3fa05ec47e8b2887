"""What a report explains, with its figures."""

import re

import pandas as pd
import pytest
import small

import autoq
from autoq.report.files import write_report
from autoq.report.plots import sensitivity_figure

pytestmark = [pytest.mark.usefixtures("clock"), pytest.mark.filterwarnings("ignore::UserWarning")]
PLAIN = [{"mode": ["skip", "static"], "observer": ["minmax", "histogram", "percentile"], "smooth": None}]


def test_a_float_layer_has_its_saving_and_its_harm_and_fragile_layers_their_cause(tmp_path):
    model = small.mlp()
    model[0].bias.data[0], model[2].weight.data[:, 0] = 3000, 0  # one huge input of layer 2
    model[2].bias.data[0], model[4].weight.data[:, 0] = -1e3, 12  # one huge weight of layer 4, whose input is 0
    terms = {"metric": "cosine", "budget": autoq.Budget(absolute=0.05), "space": PLAIN}
    result = small.tuner(model, objective="latency", **terms).tune()
    assert re.match(
        r"static \w+.* would save 8 ms \(44.4% of the latency\), and add [\d.]+ to", result.plan.reasons["2"]
    )
    fragile = result.to_dict()["fragile_layers"]
    assert [(own["layer"], own["cause"]) for own in fragile[:2]] == [("2", "activations"), ("4", "weights")]
    assert fragile[0]["distortion"] == result.profile.query("layer == '2' and choice != 'skip'")["distortion"].min()
    assert "Most fragile" in repr(result) and "In float: 2, because static" in repr(result)

    [heat] = sensitivity_figure(result.profile).data
    assert (heat.text == "~").sum() == (~result.profile["measured"]).sum() > 0
    write_report(result, tmp_path)
    assert "log scale" in (tmp_path / "sensitivity.html").read_text()
    best_float = pd.read_csv(tmp_path / "front.csv").set_index("origin").loc["best float"]
    assert best_float["latency_ms"] == 30 and "best float" in [trace.name for trace in result.plot().data]


def test_a_miss_says_which_figures_of_its_nearest_trials_failed_and_by_how_much():
    terms = {"metric": "cosine", "budget": autoq.Budget(absolute=1e-9), "limits": autoq.Limits(latency_ms=8)}
    text = repr(small.tuner(objective="latency", space=PLAIN, trials=3, **terms).tune())
    assert "No plan met the limit of 8 ms. Nearest: trial 1, with 10 ms (2 ms over)." in text
    drop, over = re.search(r"overall: trial \d; .* with a validation drop of (\S+) \((\S+) over\)", text).groups()
    assert float(over) == pytest.approx(float(drop) - 1e-9, rel=0.01)


def test_a_trial_that_loses_a_tie_is_named(clock):
    clock["0"] = 10.1
    result = small.tuner(
        objective="latency", strategy="grid", space=[PLAIN[0] | {"observer": "minmax"}], trials=64
    ).tune()
    assert "0" in small.quantized_layers(result.model)
    assert "takes 0.6% less time, which is too little to matter" in repr(result)
