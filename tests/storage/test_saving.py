import gc
import json
import pathlib
from pathlib import Path

import pytest
import small
import torch
from quant.programs import unfused
from safetensors.torch import load_file, save_file
from torch import nn

import autoq
from autoq.models.batches import relative_error
from autoq.quant import machine
from autoq.quant.builder import amend
from autoq.quant.kernels.engine import engine
from autoq.quant.kernels.memory import has_memory

X = torch.linspace(-1, 1, 48).reshape(3, 16)


@pytest.fixture
def saved():
    quantized = autoq.quantize(small.mlp(), autoq.Choice("static"), [X])
    autoq.save(quantized, "saved")
    return quantized


def edit_manifest(**changes):
    path = Path("saved/manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: small.mlp(width=32), '"0" has out_features 32'),
        (lambda: small.mlp()[:3], 'lacks module "3"'),
        (lambda: small.mlp().append(nn.Linear(4, 4)), 'extra module "5"'),
        (lambda: nn.Sequential(*[nn.Tanh() if isinstance(m, nn.ReLU) else m for m in small.mlp()]), "class Tanh"),
    ],
)
def test_another_architecture_is_refused(saved, other, message):
    with pytest.raises(autoq.InputError, match=message):
        autoq.load("saved", other())


def test_another_number_of_heads_is_refused():
    autoq.save(autoq.quantize(small.bert(), autoq.Choice("dynamic")), "saved")
    with pytest.raises(autoq.InputError, match=r"wrong architecture.*head"):
        autoq.load("saved", small.bert(num_attention_heads=2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("2.scale"), 'tensor "2.scale" is missing'),
        (lambda t: t.update(stray=torch.ones(1)), 'extra tensor "stray"'),
        (lambda t: t["0.qweight"].add_(1), "checksum"),
    ],
)
def test_changed_tensors_are_refused(saved, change, message):
    tensors = {name: t.clone() for name, t in load_file("saved/model.safetensors").items()}
    change(tensors)
    save_file(tensors, "saved/model.safetensors")
    with pytest.raises(autoq.InputError, match=message):
        autoq.load("saved", small.mlp())


@pytest.mark.parametrize("name", ["model.safetensors", "manifest.json"])
def test_a_truncated_file_is_named(saved, name):
    path = Path("saved", name)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(autoq.InputError, match=f"{name} is truncated"):
        autoq.load("saved", small.mlp())


def test_a_newer_format_is_refused(saved):
    edit_manifest(format_version=99)
    with pytest.raises(autoq.InputError, match="format version 99"):
        autoq.load("saved", small.mlp())


@pytest.mark.parametrize("crash_at", [0, 1, 2])
def test_a_crash_while_saving_leaves_the_previous_model(saved, monkeypatch, crash_at):
    other, replace, moves = autoq.quantize(small.mlp(seed=1), autoq.Choice("dynamic")), pathlib.Path.replace, []

    def crashing(path, target):
        if len(moves) == crash_at:
            raise OSError("the disk is full")
        moves.append(replace(path, target))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(pathlib.Path, "replace", crashing)
        autoq.save(other, "saved")
    assert torch.equal(autoq.load("saved", small.mlp())(X), saved(X))
    autoq.save(other, "saved")
    assert torch.equal(autoq.load("saved", small.mlp())(X), other(X))
    assert sorted(path.name for path in Path("saved").iterdir()) == ["manifest.json", "model.safetensors"]


def test_a_float_checkpoint_is_never_overwritten(saved):
    Path("checkpoint").mkdir()
    Path("checkpoint/model.safetensors").write_text("precious")
    with pytest.raises(autoq.InputError, match="not autoq's"):
        autoq.save(saved, "checkpoint")


def test_code_named_in_the_folder_runs_only_on_request(saved):
    Path("maker.py").write_text("import small\nopen('ran', 'w').close()\nmake = small.mlp\n")
    edit_manifest(source={"factory": "maker.py:make", "args": {}})
    with pytest.raises(autoq.InputError, match="trust_code"):
        autoq.load("saved")
    assert not Path("ran").exists()
    assert torch.equal(autoq.load("saved", trust_code=True)(X), saved(X))
    edit_manifest(source={"transformers": "pipeline", "config": {}})
    with pytest.raises(autoq.InputError, match="no model class"):
        autoq.load("saved")


def test_serving_imports_nothing_of_the_search(saved):
    code = """
import sys, torch, autoq
from torch.nn import Linear, ReLU, Sequential
autoq.load("saved", Sequential(Linear(16, 64), ReLU(), Linear(64, 64), ReLU(), Linear(64, 4)))(torch.ones(1, 16))
names = [name.split(".")[:2] for name in sys.modules]
print(*sorted({".".join(name) for name in names if name[0] in ("autoq", "mlflow", "optuna", "pandas")}))
"""
    parts = "capture", "engine", "errors", "models", "quant", "runtimes", "storage", "torch_private"
    assert small.python(code).split() == ["autoq", *(f"autoq.{part}" for part in parts)]


@pytest.mark.filterwarnings("ignore:.*layers run on")
def test_a_model_saved_in_format_1_still_opens():
    from fixtures.format_1 import Mixed, inputs

    folder = small.ROOT / "tests/fixtures/format-1"
    found = (model := autoq.load(folder / "model", Mixed()))(*inputs())
    assert model.forward.last.program.native_calls or engine() is None
    torch.testing.assert_close(
        found, torch.tensor(json.loads((folder / "outputs.json").read_text())), atol=2e-3, rtol=0
    )


@pytest.mark.skipif(engine() is None, reason="no engine")
def test_a_loaded_model_holds_each_weight_once():
    model, x = small.mlp(width=512), torch.randn(4, 16)
    autoq.save(autoq.quantize(model, autoq.Choice("dynamic")), "saved")

    def int8_bytes():
        gc.collect()
        tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.dtype is torch.int8]
        return sum({t.data_ptr(): t.nbytes for t in tensors if has_memory(t)}.values())

    before, loaded = int8_bytes(), autoq.load("saved", model)
    loaded(x)
    assert 512 * 512 < int8_bytes() - before < 1.35 * 512 * 512


def test_a_model_saved_before_the_engine_moves_to_it_and_keeps_its_residuals():
    model, batches = small.resnet(), small.pictures()["calibration"]
    plan = autoq.plan_of(autoq.quantize(model, autoq.Choice("static"), batches))
    old = autoq.quantize(model, autoq.Plan(plan, kernels=dict.fromkeys(plan, "onednn")), batches)
    amend(old, evidence=None)
    autoq.save(old, "saved")
    edit_manifest(format_version=1, rewrites={"captured": [], "shared": [], "channels_last": True})
    loaded = autoq.load("saved", model)
    if engine() and not machine.has("amx_int8"):
        assert set(autoq.plan_of(loaded).kernels.values()) == {engine().name}
    assert (
        relative_error(loaded(batches[0]), unfused(old, batches[0]))
        < relative_error(old(batches[0]), loaded(batches[0])) / 2
    )


@pytest.mark.filterwarnings("ignore:.*(Sparse|ComplexHalf|quantize_per)")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.complex(x, 2 * x).to(torch.complex128),
        lambda x: torch.complex(x, 2 * x).to(torch.complex32),
        lambda x: torch.complex(x, 2 * x).conj(),
        lambda x: torch.complex(x, 2 * x).to_sparse(),
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: x.to_sparse_bsc((2, 2)),
        lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.quint8),
        lambda x: torch.quantize_per_channel(x, torch.linspace(0.1, 0.2, 4), torch.arange(4), 1, torch.qint8),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x[:1].expand(4, 4),
        lambda x: x[:0],
    ],
)
@pytest.mark.parametrize("registered", [True, False])
def test_a_tensor_of_any_type_and_layout_comes_back(make, registered):
    def holding(table):
        model = nn.Sequential(nn.Linear(16, 16))
        (model.register_buffer if registered else model.__setattr__)("table", table)
        return model

    def values(table):
        return (table.dequantize() if table.is_quantized else table.to_dense()).to(torch.complex128)

    table = make(torch.randn(4, 4).relu())
    autoq.save(autoq.quantize(holding(table), autoq.Choice("dynamic")), "saved")
    found = autoq.load("saved", holding(make(torch.ones(4, 4)))).table
    assert (found.dtype, found.layout) == (table.dtype, table.layout) and values(found).equal(values(table))


class Graph(nn.Sequential):
    def __init__(self):
        super().__init__(*small.mlp())
        self.register_buffer("edges", torch.eye(4).roll(1, 0).to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.edges, super().forward(x).T).T


def test_a_model_with_a_sparse_buffer_is_tuned():
    result = small.tuner(Graph(), metric="cosine", trials=2).tune()
    assert result.trial == 1 and relative_error(result.model(X), Graph()(X)) < 0.05


def test_a_config_that_holds_infinity_loads_by_itself():
    model = small.bert(limits={"steps": [0.0, float("inf")]}, floor=float("-inf"), hub_token="made-up-token")
    autoq.save(autoq.quantize(model, autoq.Choice("dynamic")), "saved")
    config = autoq.load("saved").config
    assert (config.limits, config.floor) == ({"steps": [0.0, float("inf")]}, float("-inf"))
    assert not any(b"made-up-token" in path.read_bytes() for path in Path("saved").iterdir())


def test_a_model_can_be_loaded_as_its_swapped_layers_alone(saved):
    loaded = autoq.load("saved", small.mlp(), fuse=False)
    assert not any("forward" in vars(module) for module in loaded.modules())
    assert small.quantized_layers(loaded) == {"0", "2", "4"} and relative_error(loaded(X), saved(X)) < 0.01


def test_files_beside_the_weights_are_replaced_unless_the_user_changed_them():
    model = autoq.quantize(small.mlp(), autoq.Choice("dynamic"))
    amend(model, files={"a.txt": b"1", "b.txt": b"1", "inner/c.txt": b"2"})
    autoq.save(model, "saved")
    Path("saved/b.txt").write_text("mine")
    amend(model, files={"a.txt": b"3", "b.txt": b"3"})
    with pytest.warns(UserWarning, match="its own b.txt"):
        autoq.save(model, "saved")
    assert {path.name: path.read_text() for path in Path("saved").rglob("*.txt")} == {"a.txt": "3", "b.txt": "mine"}
    manifest = Path("saved/manifest.json")
    manifest.write_text(manifest.read_text().replace('"a.txt"', '"../a.txt"'))
    with pytest.raises(autoq.InputError, match="not files of the folder"):
        autoq.load("saved", small.mlp())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("mode", ["weight_only", "dynamic"])
def test_a_table_that_is_tied_to_a_linear_layer_comes_back(mode, bits):
    model, ids = nn.Sequential(nn.Embedding(40, 64), nn.Linear(64, 40)), torch.arange(6)
    model[1].weight = model[0].weight
    autoq.save(quantized := autoq.quantize(model, autoq.Choice(mode, weight_bits=bits)), "saved")
    assert autoq.load("saved", model)(ids).equal(quantized(ids))
