"""The contract that every runtime keeps."""

import numpy as np
import onnx
import onnxruntime
import pytest
import small
import torch
from quant.hard_models import CASES
from torch import nn

import autoq
from autoq import runtimes
from autoq.measure.workload import Workload
from autoq.models.batches import named_tensors, relative_error
from autoq.models.caller import Caller
from autoq.quant.builder import Builder
from autoq.runtimes.onnx.model import import_openvino
from autoq.search.profile.layer_times import time_layers, time_of
from autoq.search.space import Space

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("untimed")]
ONNX = ["onnxruntime", "openvino"]
CHOICES = [
    autoq.Choice("skip"),
    autoq.Choice("static", "minmax"),
    autoq.Choice("static", "minmax", smooth=0.5, symmetric=True),
    autoq.Choice("dynamic", per_token=True),
    autoq.Choice("dynamic", per_token=False),
]
_BUILDERS = {}


def started(runtime, name):
    if name not in _BUILDERS:
        model, batch, _ = CASES[name]()
        builder, batches = Builder(model, Caller()), [batch(8) for _ in range(6)]
        builder.calibrate(batches, ["minmax"])
        _BUILDERS[name] = builder, batches, batch
    builder, batches, batch = _BUILDERS[name]
    found = runtimes.runtime_class(runtime)(builder)
    with torch.no_grad():
        found.start(batches, batch(1))
    return found, batch


@pytest.mark.parametrize("runtime", runtimes.RUNTIMES)
@pytest.mark.parametrize("name", ["bert", "residual_network", "gpt2_with_tied_head", "shared_layer"])
def test_plans_stay_close_to_float_at_other_shapes_and_reload(runtime, name):
    found, batch = started(runtime, name)
    last = batch(3)
    expected = named_tensors(Caller()(found.builder.float_model, last))
    for choice in CHOICES:
        for on in {False, choice.mode == "static"}:
            plan = found.builder.expand(choice)
            model = found.deliver(autoq.Plan(plan, dict.fromkeys(found.options, on)))
            output = named_tensors(Caller()(model, last))
            assert list(output) == list(expected)
            assert relative_error(output, expected) < (1e-4 if choice.mode == "skip" else 0.06), (choice, on)
    autoq.save(model, "saved")
    assert relative_error(named_tensors(Caller()(autoq.load("saved", found.builder.float_model), last)), output) == 0


def operators(runtime, graph):
    """The multiplications that the runtime will really run, and whether each is in integers."""
    if runtime == "openvino":
        core = import_openvino().Core()
        compiled = core.compile_model(core.read_model(graph), "CPU")
        facts = [op.get_rt_info() for op in compiled.get_runtime_model().get_ops()]
        return [
            f["runtimePrecision"].astype(str) in ("u8", "i8")
            for f in facts
            if f["layerType"].astype(str) in ("FullyConnected", "Convolution")
        ]
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimized.onnx", 3
    onnxruntime.InferenceSession(graph, options)
    kinds = [node.op_type for node in onnx.load("optimized.onnx").graph.node]
    return [
        any(word in kind for word in ("Integer", "Q"))
        for kind in kinds
        if any(word in kind for word in ("MatMul", "Conv", "Gemm"))
    ]


@pytest.mark.parametrize("runtime", ONNX)
@pytest.mark.parametrize("name", ["residual_network", "single_linear"])
def test_what_is_offered_runs_on_integer_kernels(runtime, name):
    found, _ = started(runtime, name)
    layers = found.builder.layers
    plans = [
        plan
        for plan in map(found.builder.expand, CHOICES[1:])
        if all(found.offers(layers[n], c) for n, c in plan.items())
    ]
    assert plans
    for plan in plans:
        assert operators(runtime, found.build(autoq.Plan(plan, found.options)).graph) == [True] * len(layers), plan


@pytest.mark.parametrize("runtime", runtimes.RUNTIMES)
def test_smoothing_is_timed_where_it_takes_a_pass_of_its_own(runtime):
    found, batch = started(runtime, "single_linear")
    (times,) = time_layers(found, Space.of(found, []), Workload([batch(2)], "median", Caller())).values()
    assert any("smoothed" in cls for cls in times) == (runtime in ONNX)
    smoothed, plain = autoq.Choice("static", smooth=0.5), {"static": (2.0, runtime)}
    assert [time_of(plain | {"static smoothed": (ms, runtime)}, smoothed)[0] for ms in (1.0, 3.0)] == [2.0, 3.0]
    assert time_of(plain, smoothed) == (2.0, runtime)


def test_the_file_is_standard_and_stores_tied_weights_once():
    found, _ = started("onnxruntime", "gpt2_with_tied_head")
    graph = found.build(found.builder.expand(autoq.Choice("skip"))).graph
    model = onnx.load_from_string(graph)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert sum(sorted(tensor.dims) == [32, 100] for tensor in model.graph.initializer) == 1
    assert onnxruntime.InferenceSession(graph).run(["logits"], {"input_ids": np.ones((5, 21), np.int64)})[0].shape == (
        5,
        21,
        100,
    )


class Picker(nn.Module):
    """Attends, then reads one token. `also` reads all tokens of the sum, and so keeps the layer before it whole."""

    def __init__(self, token, also):
        super().__init__()
        self.token, self.also = token, also
        self.out, self.last, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x, keep):
        mixed = nn.functional.scaled_dot_product_attention(*[x[:, None]] * 3, keep[:, None])[:, 0]
        summed = self.out(mixed) + x + x.mean(1, keepdim=True)
        picked = self.norm(self.last(summed).relu() + summed)[:, self.token]
        return picked + summed.mean(1) if self.also else picked


@pytest.mark.parametrize("runtime", ONNX)
@pytest.mark.parametrize(("token", "also", "cut"), [(0, False, 2), (-1, False, 2), (0, True, 1), (1, False, 0)])
def test_layers_are_given_only_the_token_that_is_read(runtime, token, also, cut):
    def batch(rows, length):
        keep = torch.rand(rows, length, length) < 0.7
        keep[0] = False  # these rows see no key at all
        return {"x": torch.randn(rows, length, 8), "keep": keep}

    model, batches = Picker(token, also), [batch(4, 6), batch(2, 5)]
    builder = Builder(model, Caller())
    builder.calibrate(batches, [])
    found = runtimes.runtime_class(runtime)(builder)
    with torch.no_grad():
        found.start(batches, batches[0])
    built, other = found.build(builder.expand(autoq.Choice("skip"))), batch(3, 9)
    torch.testing.assert_close(built(**other), model(**other), atol=1e-5, rtol=1e-4)
    graph = onnx.load_from_string(built.graph)
    graph.graph.output.extend(onnx.ValueInfoProto(name=site.output) for site in found.graph.sites)
    _, *outputs = onnxruntime.InferenceSession(graph.SerializeToString()).run(
        None, {k: v.numpy() for k, v in other.items()}
    )
    assert [y.shape[1] for y in outputs] == [9] * (2 - cut) + [1] * cut


@pytest.mark.parametrize("runtime", [*ONNX, "auto"])
def test_a_run_is_judged_on_its_runtime(runtime):
    result = small.tuner(runtime=runtime, trials=12, budget=autoq.Budget(absolute=0.03)).tune()
    assert result.verdict == "certified" and "failed" not in set(result.trials["status"])
    assert set(result.trials["runtime"][1:]) == (set(runtimes.RUNTIMES) if runtime == "auto" else {runtime})
    if runtime != "auto":
        result.save("saved")
        x = torch.randn(7, 16)
        plain = onnxruntime.InferenceSession("saved/model.onnx").run(None, {"input": x.numpy()})[0]
        assert relative_error(torch.from_numpy(plain), result.model(x)) < 0.02


def test_a_model_that_cannot_be_exported_is_explained():
    model, batch, _ = CASES["detr"]()
    with pytest.raises(autoq.InputError, match="plain tensors"):
        autoq.Tuner(model, [batch(2)], [batch(2)], [batch(2)], runtime="onnxruntime", tracking_uri=None).tune()


def test_full_range_from_another_cpu_is_refused_where_it_would_saturate(monkeypatch):
    found, _ = started("onnxruntime", "single_linear")
    autoq.save(found.build(found.builder.expand(autoq.Choice("static", "minmax", False))), "saved")
    monkeypatch.setattr("autoq.quant.machine.cpu", lambda: "an older CPU")
    monkeypatch.setattr("autoq.runtimes.onnx.model.saturates", lambda: True)
    with pytest.raises(autoq.InputError, match="saturate"):
        autoq.load("saved")
