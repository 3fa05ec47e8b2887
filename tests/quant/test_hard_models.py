import copy
import pickle
import shutil

import pytest
import small
import torch
from quant.hard_models import CASES
from quant.programs import Around
from torch import nn
from torch._dynamo.utils import counters

import autoq
from autoq.models.batches import relative_error, tensors_in
from autoq.models.caller import Caller
from autoq.quant.layers.base import QuantLayer

pytestmark = pytest.mark.filterwarnings("ignore")
run = torch.no_grad()(Caller().__call__)
MODES = ["static", "dynamic"]


def built(name, mode):
    torch.manual_seed(0)
    model, batch, layers = CASES[name]()
    return (
        model.eval(),
        autoq.quantize(model, autoq.Choice(mode, "minmax"), [batch(8) for _ in range(12)]),
        batch,
        layers,
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_the_layers_run_in_int8_and_stay_close_to_float(name, mode):
    model, quantized, batch, layers = built(name, mode)
    last = batch(3)
    assert 0 < relative_error(run(quantized, last), run(model, last)) < 0.06
    called = set()
    for layer in layers:
        assert autoq.plan_of(quantized)[layer].mode != "skip"
        assert isinstance(quantized.get_submodule(layer), QuantLayer)
        quantized.get_submodule(layer).register_forward_hook(lambda *_, layer=layer: called.add(layer))
    run(quantized, last)
    assert called == set(layers)


def test_every_model_reloads_identically_in_a_new_process(tmp_path):
    for name in CASES:
        for mode in MODES:
            _, quantized, batch, _ = built(name, mode)
            autoq.save(quantized, f"{name}-{mode}")
            last = batch(3)
            torch.save((last, list(tensors_in(run(quantized, last)))), f"{name}-{mode}.pt")
    printed = small.python(f"""
import torch, autoq
from autoq.models.batches import tensors_in
from autoq.models.caller import Caller
from quant.hard_models import CASES
torch.manual_seed(99)
torch.set_grad_enabled(False)
for name, case in CASES.items():
    for mode in {MODES}:
        batch, expected = torch.load(f"{{name}}-{{mode}}.pt", weights_only=False)
        found = tensors_in(Caller()(autoq.load(f"{{name}}-{{mode}}", case()[0]), batch))
        print(name, mode, all(torch.equal(a, b) for a, b in zip(found, expected, strict=True)))
""")
    assert printed.splitlines() == [f"{name} {mode} True" for name in CASES for mode in MODES]


@pytest.mark.parametrize("name", ["bert", "residual_network", "encoder_with_padding", "gru_with_a_state"])
def test_copies_give_identical_outputs(name):
    _, quantized, batch, _ = built(name, "static")
    last = batch(3)
    expected = run(quantized, last)
    other = autoq.quantize(CASES[name]()[0], autoq.plan_of(quantized), [batch(2)])
    run(other, last)
    other.load_state_dict(quantized.state_dict())
    for twin in copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized)), other:
        assert relative_error(run(twin, last), expected) == 0


def test_the_callers_model_is_unchanged_and_shares_nothing():
    model = small.resnet().train()
    before = copy.deepcopy(model.state_dict())
    quantized = autoq.quantize(model, autoq.Choice("static"), small.pictures()["calibration"])
    assert model.training and not quantized.training
    assert all(torch.equal(before[key], value) for key, value in model.state_dict().items())
    mine = {tensor.data_ptr() for tensor in model.state_dict().values()}
    assert not mine & {tensor.data_ptr() for tensor in quantized.state_dict().values()}


def test_a_parametrized_model_still_works_afterwards():
    model, _, batch, _ = built("parametrizations", "static")
    assert nn.utils.parametrize.is_parametrized(model[0])
    assert model(batch(2)).shape == (2, 16)


def test_save_pretrained_points_to_autoq_save():
    with pytest.raises(autoq.InputError, match=r"autoq\.save"):
        built("bert", "dynamic")[1].save_pretrained("folder")


@pytest.mark.parametrize("kept", ["transformer.wte", "lm_head"])
def test_tied_layers_each_take_their_own_choice(kept):
    model, batch, _ = CASES["gpt2_with_tied_head"]()
    plan = {name: autoq.Choice("skip" if name == kept else "dynamic") for name in ("transformer.wte", "lm_head")}
    quantized = autoq.quantize(model, plan, [batch(4)])
    assert torch.equal(quantized.get_submodule(kept).weight, model.lm_head.weight)
    assert sum(choice.mode != "skip" for choice in autoq.plan_of(quantized).values()) == 1


def test_a_shared_layer_has_one_choice_and_is_stored_once():
    from safetensors.torch import load_file

    _, quantized, _, _ = built("shared_layer", "static")
    assert list(autoq.plan_of(quantized)) == ["fc"] and quantized.fc is quantized.alias
    autoq.save(quantized, "saved")
    assert sum(tensor.dtype == torch.int8 for tensor in load_file("saved/model.safetensors").values()) == 1


def test_code_that_reads_the_weight_sees_floats():
    model, quantized, _, _ = built("conv1d_of_gpt2", "dynamic")
    assert (quantized[0].weight.dtype, quantized[0].weight.shape, quantized[0].nf) == (torch.float32, (16, 24), 24)
    assert relative_error(quantized[0].weight + 0, model[0].weight) < 0.02
    assert built("single_linear", "static")[1].in_features == 16


def test_an_embedding_takes_a_quarter_of_the_space_and_keeps_its_padding_row():
    table = nn.Embedding(1000, 128, padding_idx=2)
    quantized = autoq.quantize(table, autoq.Choice("static"))
    assert sum(t.nbytes for t in quantized.state_dict().values()) < table.weight.nbytes / 3.7
    assert not quantized(torch.tensor([2])).any()


def test_hooks_still_fire():
    model, seen = small.mlp(), []
    model[0].register_forward_hook(lambda module, args, output: seen.append(output.shape))
    quantized = autoq.quantize(model, autoq.Choice("static"), [torch.randn(4, 16)])
    seen.clear()
    quantized(torch.randn(5, 16))
    assert seen == [(5, 64)]


def test_an_unreached_branch_gets_no_range():
    model = Around(lambda m, x: m.usual(x) if len(x) > 1 else m.rare(x), usual=nn.Linear(4, 4), rare=nn.Linear(4, 4))
    with pytest.warns(UserWarning, match="rare"):
        quantized = autoq.quantize(model, autoq.Choice("static"), [torch.randn(8, 4)])
    assert autoq.plan_of(quantized).reasons == {"rare": "calibration never ran it"}
    assert torch.equal(quantized(x := torch.randn(1, 4)), model(x))


def test_a_wrong_conversion_is_refused():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = nn.Parameter(torch.randn(4, 4))

        def forward(self, x):
            return x @ self.matrix

    autoq.register_layer(Shifted, lambda layer: nn.Linear(4, 4))
    with pytest.raises(autoq.InputError, match="computes something else"):
        autoq.quantize(nn.Sequential(Shifted()), autoq.Choice("static"), [torch.randn(8, 4)])


@pytest.mark.parametrize(
    "recipe", [autoq.Choice("static", "histogram", reduce_range=False), autoq.Choice("dynamic", per_channel=True)]
)
def test_a_hand_written_recipe_traces_and_exports(recipe):
    from transformers import RobertaConfig, RobertaModel

    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    model = Around(lambda m, ids: m.roberta(ids)[0], roberta=RobertaModel(RobertaConfig(num_hidden_layers=3, **sizes)))
    plan = autoq.Plan({f"roberta.encoder.layer.{block}.intermediate.dense": recipe for block in (1, 2)})
    ids, other = torch.randint(3, 100, (4, 9)), torch.randint(3, 100, (7, 9))
    quantized = autoq.quantize(model, plan, [ids])
    assert [name for name, choice in autoq.plan_of(quantized).items() if choice.mode != "skip"] == list(plan)
    with torch.no_grad():
        exported = torch.export.export(quantized, (ids,), dynamic_shapes=(({0: torch.export.Dim.AUTO},),)).module()
        for twin in torch.jit.trace(quantized, ids), exported:
            assert relative_error(twin(other), quantized(other)) < 1e-4


@pytest.mark.parametrize("name", ["residual_network", "single_linear", "encoder_layer_with_stubs"])
def test_torch_compile_sees_no_graph_break(name):
    _, quantized, batch, _ = built(name, "static")
    if name == "encoder_layer_with_stubs":
        quantized, batch = quantized.encoder, lambda n: torch.randn(n, 5, 128)
    compiled, x = torch.compile(quantized, fullgraph=True, backend="aot_eager"), batch(3)
    assert relative_error(run(compiled, x), run(quantized, x)) < 0.02


@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
def test_a_plan_with_compile_runs_on_the_real_compiler_and_reloads():
    model, batch = small.bert(num_attention_heads=2), small.tokens(2, 9)
    plain = autoq.quantize(model, autoq.Choice("dynamic"), [batch])
    autoq.save(autoq.quantize(model, autoq.Plan(autoq.plan_of(plain), {"compile": True}), [batch]), "saved")
    counters.clear()
    with torch.no_grad():
        assert relative_error(autoq.load("saved", model)(**batch), plain(**batch)) < 0.02
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]
