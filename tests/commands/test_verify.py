"""What a saved model knows of its weights and data, and what `verify` makes of that."""

import json
from pathlib import Path

import pytest
import small

import autoq
from autoq.quant.builder import amend, record_of

pytestmark = [
    pytest.mark.usefixtures("untimed"),
    pytest.mark.filterwarnings("error::UserWarning", "ignore:.*Any type hint"),
]  # MLflow's, on import


def nudged():
    model = small.mlp()
    model[4].bias.data += 1e-3
    return model


def other_data(kind):
    data = small.data()
    return {
        "fresh": data | {"holdout": small.labelled(640, 9)},
        "rebatched": data | {"holdout": small.labelled(640, 3, size=20)[::-1]},
        "swapped": data | {"validation": small.labelled(256, 9), "holdout": data["validation"] + data["calibration"]},
    }[kind]


def verify(folder, status=0, **changes):
    return small.cli_json("verify", folder, small.write_config(".", **changes), status=status)


def test_a_tuned_model_holds_nothing_of_single_rows_and_is_certified_only_on_unused_ones():
    small.tuner(trials=2).tune().save("saved")
    evidence = json.loads(Path("saved/manifest.json").read_text())["evidence"]
    assert evidence.pop("finalists") == 1 and evidence.pop("other_tensors") == {}
    assert evidence.keys() == {"weights", "searched", "judged", "model"}
    assert all(len(checksum) == 64 for checksum in evidence.values())
    for kind, verdict in ("fresh", "certified"), ("rebatched", "certified"), ("swapped", "observed"):
        facts = verify("saved", data={"factory": f"{__file__}:other_data", "args": {"kind": kind}})
        assert facts["verdict"] == verdict, kind
    facts = verify("saved", 3, model={"factory": f"{__file__}:nudged"})
    assert "other weights" in facts["summary"] and facts["drop"] == 0


def test_a_model_from_quantize_knows_its_weights_too():
    autoq.save(autoq.quantize(small.mlp(), autoq.Choice("dynamic")), "saved")
    assert verify("saved")["verdict"] == "observed"
    assert verify("saved", 3, model={"factory": f"{__file__}:nudged"})["other_weights"]


def retrained():
    model = small.mlp()
    model[2].weight.data[0, 0] += 0.02
    return model


def test_a_model_without_a_checksum_is_known_by_its_quantized_weights():
    amend(model := autoq.quantize(small.mlp(), autoq.Choice("dynamic")), evidence=None)
    autoq.save(model, "saved")
    assert not verify("saved")["other_weights"]
    assert verify("saved", 3, model={"factory": f"{__file__}:retrained"})["other_weights"]


def test_a_trial_picked_after_a_look_is_not_certified_without_the_study_that_names_those_rows():
    model = small.tuner(trials=2).tune().model
    amend(model, evidence=record_of(model).evidence | {"finalists": None})
    autoq.save(model, "saved")
    facts = verify("saved", data={"factory": f"{small.__file__}:data", "args": {"holdout": 639}})
    assert facts["verdict"] == "observed" and "search.storage" in facts["summary"]


def test_a_graph_without_a_checksum_is_known_by_its_int8_matrices():
    model = small.tuner(trials=2, runtime="onnxruntime").tune().model
    amend(model, evidence=None)
    autoq.save(model, "saved")
    assert not verify("saved")["other_weights"]
    assert verify("saved", 3, model={"factory": f"{__file__}:retrained"})["other_weights"]
