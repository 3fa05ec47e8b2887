"""An exported engine gives the delivered model's outputs without torch, for any input that it takes, or is refused."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import checkpoints
import numpy as np
import pytest
import small
import torch
from quant.programs import Around
from tokenizers import Tokenizer
from torch import nn

import autoq
from autoq.engine.program.folder import opened
from autoq.models.caller import Caller
from autoq.quant.kernels.engine import engine
from autoq.runtimes.engine.folder import drafted
from autoq.runtimes.engine.model import Notes
from autoq.runtimes.engine.writer import write_engine
from autoq.runtimes.tracing import Flat

pytestmark = [pytest.mark.skipif(engine() is None, reason="no engine"), pytest.mark.usefixtures("untimed")]

WITHOUT_TORCH = "import sys; sys.modules.update(dict.fromkeys(['torch', 'autoq', 'transformers']))\n"


@torch.no_grad()
def exported(model, *batches):
    with drafted(Path("engine")) as draft:
        written = write_engine(draft, Flat(model, Caller(), batches[0]), batches, batches, Notes(0, None, None, {}))
    return opened(Path("engine")), written


def quantized(run, **layers):
    return autoq.quantize(Around(run, **layers or {"fc": nn.Linear(8, 8)}).eval(), autoq.Choice("dynamic"))


@torch.no_grad()
def assert_same(served, model, *inputs):
    (found,) = served(*(x.numpy() for x in inputs)).values()
    torch.testing.assert_close(torch.from_numpy(found), model(*inputs))


def block(page, language, containing=""):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", Path(page).read_text(), re.DOTALL | re.MULTILINE)
    return next(text for text in blocks if containing in text)


def output_of(*command, folder="."):
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_manual_leads_from_a_tune_to_an_answer_in_python_and_in_c():
    page, secret = small.ROOT / "docs/serving.md", "zebrafinch"
    checkpoints.with_tokenizer(checkpoints.bert("ForSequenceClassification", id2label={0: "no", 1: "yes"}))
    table = checkpoints.write_tables(
        lambda row: {"text": f"{checkpoints.sentence(6 + row % 5)} {secret}", "label": row % 2}
    )
    assert small.cli("init", "float").exit_code == 0
    facts = small.cli_json("tune", "config.yaml", *checkpoints.overrides())
    assert small.cli_json(*shlex.split(block(page, "sh").splitlines()[-1])[1:])["difference"] < 1e-5
    delivered, tokenizer = autoq.load("out/model"), Tokenizer.from_file("sentiment/tokenizer.json")
    tokenizer.enable_padding()

    @torch.no_grad()
    def logits(texts):
        rows = tokenizer.encode_batch(texts)
        ids, mask = torch.tensor([row.ids for row in rows]), torch.tensor([row.attention_mask for row in rows])
        return ids, delivered(input_ids=ids, attention_mask=mask).logits

    texts = [checkpoints.sentence(words) for words in (1, 40, 7, 3, 12, 2)]
    labels = output_of(sys.executable, "-c", WITHOUT_TORCH + block(page, "python"), *texts).split()
    assert labels == [["no", "yes"][best] for best in logits(texts)[1].argmax(-1)]

    Path("classify.c").write_text(block(page, "c"))
    output_of("sh", "-c", block(page, "sh", "cc ").splitlines()[0])
    (ids,), (expected,) = logits(texts[1:2])
    found = output_of("./classify", *map(str, ids.tolist())).split()
    assert list(map(float, found)) == pytest.approx(expected.tolist(), rel=1e-4)

    card = Path("sentiment/README.md")
    assert f"`{facts['verdict']}`" in card.read_text() and "<= 512" in card.read_text()
    example = block(card, "python").replace("path/to/this/folder", "sentiment")
    assert output_of(sys.executable, "-c", WITHOUT_TORCH + example) == "{'logits': (2, 2)}\n"
    Path("sentiment/main.c").write_text(block(card, "c"))
    assert output_of("sh", "-c", block(card, "sh"), folder="sentiment") == "logits has 2 axes\n"
    private = [secret.encode(), *(np.array(tokenizer.encode(text).ids).tobytes() for text in table["text"])]
    for file in filter(Path.is_file, Path("sentiment").glob("*")):
        assert not any(map(file.read_bytes().__contains__, private)), file


def test_a_result_exports_itself_and_verify_repeats_its_verdict():
    result = small.tuner(trials=2).tune()
    Path("engine").mkdir()
    assert result.export("engine", format="engine")["difference"] < 1e-5
    Path("engine/notes.txt").write_text("mine")
    result.export("engine", format="engine")
    assert Path("engine/notes.txt").read_text() == "mine" and not list(Path("engine").glob(".*"))
    verified = small.cli_json("verify", "engine", small.write_config("."))
    assert (verified["verdict"], verified["drop"]) == (result.verdict, result.drop)
    assert json.loads(opened(Path("engine")).notes)["verdict"] == result.verdict
    other = small.write_config(".", model={"factory": f"{small.__file__}:mlp", "args": {"seed": 1}})
    assert small.cli_json("verify", "engine", other, status=3)["other_weights"]

    result.export("saved")
    assert autoq.plan_of(autoq.load("saved", small.mlp())) == result.plan
    with pytest.raises(autoq.InputError, match="holds files and no exported engine"):
        result.export("saved", format="engine")
    with pytest.raises(autoq.InputError, match='nearest: "engine"'):
        result.export("elsewhere", format="engin")


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x, mask):
        if x.shape[1] > 40:
            raise ValueError("too long")
        y = self.fc(x) + (x.shape[0] == 1) + 2 * (x.shape[1] > 16)
        return y if mask.all() else y * mask[..., None]


def test_it_has_programs_for_the_sizes_and_masks_that_the_data_lacks():
    model = autoq.quantize(Branching(), autoq.Choice("dynamic"))
    served, written = exported(model, {"x": torch.randn(1, 5, 8), "mask": torch.ones(1, 5, dtype=torch.long)})
    assert not written.gaps
    for rows, length, padding in (1, 1, 0), (1, 30, 3), (7, 2, 1), (4, 40, 0):
        mask = (torch.arange(length) >= padding).long().repeat(rows, 1)
        assert_same(served, model, torch.randn(rows, length, 8), mask)
    with pytest.raises(ValueError, match="40"):
        served(np.ones((1, 41, 8), "float32"), np.ones((1, 41), "int64"))


def test_a_branch_on_values_that_the_data_never_took_is_an_error():
    model = quantized(lambda m, x: m.fc(x) * (1 if x.min() > -50 else 2 if x.max() < 50 else 3))
    served, _ = exported(model, torch.randn(2, 8), torch.randn(2, 8) - 100)
    assert_same(served, model, torch.randn(5, 8) - 100)
    with pytest.raises(ValueError, match="branch"):
        served(np.array([[100, -100] * 4], "float32"))


def test_square_images_do_not_bind_an_export_to_squares():
    model = quantized(lambda m, x: m.conv(x).relu(), conv=nn.Conv2d(3, 4, 3))
    served, written = exported(model, torch.randn(2, 3, 8, 8))
    assert_same(served, model, torch.randn(1, 3, 5, 21))
    assert "input_0.shape[3] == input_0.shape[2]" in written.bounds[0].sizes


def test_a_model_with_a_program_for_each_length_says_which_it_lacks():
    model = quantized(lambda m, x: sum(m.fc(x[:, token]) for token in range(x.shape[1])))
    served, written = exported(model, torch.randn(2, 6, 8))
    assert_same(served, model, torch.randn(9, 6, 8))
    assert list(written.gaps) == ["each size along that axis needs a program of its own"]


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda m, x: m.last(m.first(x).sort().values), 'sort, between the layer "first" and the layer "last"'),
        (lambda m, x: m.last(x) * m.first(x).sum().item(), "cannot be captured as one program, since it branches"),
    ],
)
def test_a_model_that_needs_torch_is_refused_and_nothing_is_written(run, reason):
    with pytest.raises(autoq.InputError, match=reason):
        exported(quantized(run, first=nn.Linear(8, 8), last=nn.Linear(8, 8)), torch.randn(2, 8))
    assert not list(Path().iterdir())


def test_layers_on_other_kernels_run_on_the_engine():
    choices = {"0": autoq.Choice("dynamic"), "2": autoq.Choice("bf16")}
    model, x = autoq.quantize(small.mlp(), autoq.Plan(choices, kernels={"0": "portable"})), torch.randn(4, 16)
    served, _ = exported(model, x)
    torch.testing.assert_close(torch.from_numpy(served(x.numpy())["output"]), model(x).detach(), rtol=0, atol=0.05)
    assert model[0].kernel == "portable"


@pytest.mark.parametrize("as_transformer", [False, True])
def test_pooling_and_normalization_of_sentence_transformers_are_inside(as_transformer):
    from autoq.models.sentence_transformers.sentence_sources import EmbeddingHead

    whole, texts = checkpoints.embedder(), ["w1 w2 w3", "w4"]
    model = whole[0].auto_model if as_transformer else whole
    if as_transformer:
        model.register_forward_hook(EmbeddingHead(whole, None), with_kwargs=True)
    batch = Caller().prepared(whole, texts)
    served, _ = exported(autoq.quantize(model, autoq.Choice("weight_only")), batch)
    found = served(**{name: x.numpy() for name, x in batch.items()})["sentence_embedding"]
    np.testing.assert_allclose(found, whole.encode(texts), atol=0.02)
