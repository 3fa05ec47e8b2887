"""An exported folder holds one model's files, and says only what is true of them."""

from pathlib import Path

import checkpoints
import pytest
import small
import torch
import transformers as hf
from torch import nn

import autoq
from autoq.engine.program.folder import FILE, opened
from autoq.models.caller import Caller
from autoq.models.files import write_files
from autoq.models.transformers.decoding import generate_exactly
from autoq.quant.kernels.engine import engine
from autoq.runtimes.engine.folder import changed_files, drafted
from autoq.runtimes.engine.model import EngineModel, Notes
from autoq.runtimes.engine.writer import write_engine
from autoq.runtimes.tracing import Flat

needs_engine = pytest.mark.skipif(engine() is None, reason="no engine")
FOLDER = Path("engine")


def write(*names):
    with drafted(FOLDER) as draft:
        write_files(draft, dict.fromkeys([FILE, *names], b"exported"))


def test_an_export_removes_the_tokenizer_of_the_one_before_and_keeps_what_the_user_wrote():
    write("tokenizer.json", "config.json")
    write_files(FOLDER, {"config.json": b"edited", "serve.py": b"mine"})
    write("spiece.model")
    assert {path.name for path in FOLDER.iterdir()} == {FILE, "SHA256SUMS", "spiece.model", "config.json", "serve.py"}
    assert not changed_files(FOLDER)


def test_a_project_that_holds_a_copy_of_the_file_keeps_its_readme():
    write_files(FOLDER, {FILE: b"copied", "README.md": b"# My server"})
    with pytest.raises(autoq.InputError, match="would be lost"):
        write("README.md")
    assert (FOLDER / "README.md").read_text() == "# My server"


class Windowed(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x, shift=None):
        y = self.fc(x) + (1 if x.shape[1] < 7 else 2 if x.shape[1] < 8 else 3)
        return y if shift is None else y + shift


@torch.no_grad()
def export(model, *batches):
    with drafted(FOLDER) as draft:
        return write_engine(draft, Flat(model, Caller(), batches[0]), batches, batches, Notes(0, None, None, {}))


@needs_engine
@torch.no_grad()
def test_the_length_that_just_fills_a_window_gets_a_program():
    model = autoq.quantize(Windowed(), autoq.Choice("dynamic"))
    assert not export(model, torch.randn(2, 4, 8)).gaps
    for length in 6, 7, 8:
        x = torch.randn(3, length, 8)
        torch.testing.assert_close(torch.from_numpy(opened(FOLDER)(x.numpy())["output"]), model(x))


@needs_engine
@pytest.mark.parametrize(("first", "second"), [({}, {"shift": 1}), ({"shift": 1}, {}), ({"shift": 1}, {"shift": None})])
def test_an_input_that_only_some_batches_have_is_refused(first, second):
    x = torch.randn(2, 4, 8)
    batches = [{"x": x} | {name: on and x for name, on in extra.items()} for extra in (first, second)]
    with pytest.raises(autoq.InputError, match="only some of the run's batches have a tensor for shift"):
        export(autoq.quantize(Windowed(), autoq.Choice("dynamic")), *batches)


@needs_engine
def test_made_up_sizes_leave_programs_for_the_runs_own_batches(monkeypatch):
    monkeypatch.setattr("autoq.runtimes.engine.branches.MOST_PROGRAMS", 2)
    monkeypatch.setattr("autoq.runtimes.engine.branches._MOST_FOR_PROBES", 1)
    written = export(autoq.quantize(Windowed(), autoq.Choice("dynamic")), torch.randn(2, 4, 8), torch.randn(2, 7, 8))
    assert len(written.bounds) == 2 and written.gaps


def mlp_with_a_graph():
    model = small.mlp()
    model.graph = "of its own"
    return model


@needs_engine
@pytest.mark.usefixtures("untimed")
def test_the_verdict_is_only_for_the_model_that_was_judged_and_the_files_that_were_written():
    config = small.write_config(".", model={"factory": f"{__file__}:mlp_with_a_graph"}, search={"trials": 2})
    facts = small.cli_json("tune", config)
    small.cli_json("export", "out", "--format", "engine", "-o", FOLDER)
    card = (FOLDER / "README.md").read_text()
    assert f"`{facts['verdict']}`" in card and f"takes {(FOLDER / FILE).stat().st_size / 1e6:.3g} MB." in card

    (FOLDER / "lib/libautoq.so").write_bytes(b"cut")
    assert "in lib/libautoq.so;" in small.cli_json("verify", FOLDER, config, status=2)["error"]

    autoq.save(autoq.quantize(mlp_with_a_graph(), autoq.Choice("weight_only", weight_bits=4)), "out/model")
    refusal = small.cli_json("export", "out", "--format", "engine", "-o", "other", status=2)["error"]
    assert f"is not trial {facts['trial']}" in refusal


@needs_engine
@pytest.mark.usefixtures("untimed")
def test_a_language_model_is_exported_with_the_verdict_on_its_perplexity_and_generates_up_to_its_last_position(
    monkeypatch,
):
    monkeypatch.setattr("autoq.runtimes.engine.generation._lengths", lambda *_: [9])  # fewer programs to capture
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "bos_token_id": 2, "eos_token_id": 3}
    checkpoints.with_tokenizer(hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=100, **sizes)))
    write_files(Path("data"), {f"{name}.txt": checkpoints.sentence(64).encode() for name in checkpoints.SPLITS})
    assert small.cli("init", "float").exit_code == 0
    facts, delivered = small.cli_json("tune", "config.yaml", *checkpoints.overrides()), autoq.load("out/model")
    small.cli_json("export", "out", "--format", "engine", "-o", FOLDER)
    ids = torch.randint(100, (3, 5))
    torch.testing.assert_close(torch.from_numpy(opened(FOLDER)(ids.numpy())["logits"]), delivered(ids).logits)
    served = opened(FOLDER)
    expected = delivered.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=9, min_new_tokens=9)
    assert served.generate(ids, max_new_tokens=9, min_new_tokens=9).tolist() == expected.tolist()
    expected = delivered.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=9, num_beams=2)
    assert served.generate(ids, max_new_tokens=9, num_beams=2).tolist() == expected.tolist()
    with pytest.raises(ValueError, match="has 16 positions, and cannot read 17 tokens"):
        served.generate(ids, max_new_tokens=13, min_new_tokens=13)
    with pytest.raises(ValueError, match="has 16 positions, and cannot read 20 tokens"):
        served.generate(ids.repeat(1, 4), max_new_tokens=1)
    card = (FOLDER / "README.md").read_text()
    assert f"`{facts['verdict']}`" in card and "the torch model's very tokens in all" in card
    example = card.partition("## Generation")[2].partition("```python")[2].partition("```")[0]
    assert small.python(example.replace("path/to/this/folder", str(FOLDER))).endswith("\n")
    with EngineModel(FOLDER) as timed:  # as `verify` times it
        assert generate_exactly(timed, {"input_ids": ids}, 7).shape == (3, 5 + 7)


class Colliding(Windowed):
    def forward(self, x):
        y = self.fc(x)
        return {"a_b": y, "a": {"b": y + 1}, "a_b_2": y + 2, 1: y + 3, "1": y + 4}


@needs_engine
def test_outputs_whose_names_would_be_the_same_are_all_kept():
    x = torch.randn(2, 4, 8)
    export(autoq.quantize(Colliding(), autoq.Choice("dynamic")), x)
    outputs = opened(FOLDER)(x.numpy())
    added = {name: round((y - outputs["a_b"]).mean()) for name, y in outputs.items()}
    assert added == {"a_b": 0, "a_b_3": 1, "a_b_2": 2, "1": 3, "1_2": 4}
