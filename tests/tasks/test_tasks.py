"""The tasks of classifying and of language modelling, and checkpoints as people have them."""

import base64
import json
import random
from pathlib import Path

import pandas as pd
import peft
import pytest
import small
import torch
import transformers as hf
from checkpoints import (
    SPLITS,
    bert,
    overrides,
    refusal,
    sentence,
    served,
    task_for,
    tuned,
    with_tokenizer,
    write_tables,
)
from PIL import Image
from sklearn.metrics import f1_score, roc_auc_score

import autoq

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("untimed")]
NAMES = ["input_ids", "attention_mask"]


@pytest.fixture(autouse=True)
def _texts():
    Path("data").mkdir()
    for name in SPLITS:
        rows = [(sentence(3 + row % 5), sentence(), ["bad", "Good"][row % 2]) for row in range(40)]
        pd.DataFrame(rows, columns=["text", "other", "label"]).to_csv(f"data/{name}.csv", index=False)
        Path(f"data/{name}.txt").write_text(sentence(700))


@pytest.mark.parametrize(
    ("settings", "metric"),
    [([], "accuracy"), (["data.text=[text, other]", "metric=f1"], "f1"), (["data.label=null"], "agreement")],
)
def test_text_classification(settings, metric):
    with_tokenizer(small.bert(id2label={0: "bad", 1: "good"}))
    facts, model = tuned("data.limit.holdout=30", *settings)
    assert (facts["metric_name"], facts["holdout_rows"]) == (metric, 30)
    assert model(**small.tokens(3, 11)).logits.shape == (3, 2)
    assert served()([["w1", "w2 w3"]] if metric == "f1" else ["w1", "w2 w3"])[0]["label"] in ("bad", "good")


def logits_for(model, tokenizer, texts):
    return torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts]).detach()


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_a_folder_stands_alone_and_a_pipeline_takes_its_model(runtime):
    tokenizer = with_tokenizer(original := bert("ForSequenceClassification", id2label={0: "bad", 1: "good"}))
    facts, model = tuned("metric=roc_auc", "latency.sequence_length=128", f"runtime={runtime}")
    table = pd.read_csv("data/holdout.csv")
    chances = logits_for(original, tokenizer, table["text"]).softmax(1)
    assert facts["float_metric"] == pytest.approx(roc_auc_score(table["label"] == "Good", chances[:, 1]))
    found = hf.pipeline("text-classification", model, tokenizer="out/model")(list(table["text"][:4]))
    assert [own["score"] for own in found] == pytest.approx(chances[:4].amax(1).tolist(), abs=0.05)
    assert [own["score"] for own in served()({"text": table["text"][:4]})] == pytest.approx(
        [o["score"] for o in found], abs=1e-3
    )
    tensors = {name: own.tolist() for name, own in tokenizer(["w5 w6"], return_tensors="pt").items()}
    assert served()(tensors)["logits"].shape == (1, 2)
    card = Path("out/model/README.md").read_text()
    assert all(words in card for words in (facts["verdict"].capitalize(), "1×128", "autoq.load(", "Linux"))
    with pytest.raises((OSError, ValueError), match=r"autoq\.load"):
        hf.AutoModelForSequenceClassification.from_pretrained("out/model")


@pytest.mark.parametrize("cell", [lambda own: ";".join("abc"[i] for i in range(3) if own[i]), json.dumps])
def test_a_multi_label_head(cell):
    settings = {"id2label": dict(enumerate("abc")), "problem_type": "multi_label_classification"}
    tokenizer = with_tokenizer(original := bert("ForSequenceClassification", **settings))
    sets = [[row % 2, row // 2 % 2, int(row % 3 == 1)] for row in range(24)]
    table = write_tables(lambda row: {"text": sentence(), "label": cell(sets[row])})
    facts, _ = tuned()
    expected = f1_score(sets, logits_for(original, tokenizer, table["text"]) > 0, average="macro")
    assert (facts["metric_name"], facts["float_metric"]) == ("f1", pytest.approx(expected))
    assert served()(["w1"])[0].keys() == {"labels", "scores"}


def test_an_adapter_is_merged_and_sizes_are_the_checkpoints():
    tokenizer = with_tokenizer(small.bert().bert.bfloat16())
    Path("float").rename(base := Path("base").absolute())
    model = hf.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3, dtype="float32")
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, lora_alpha=99))
    adapted.save_pretrained("float")
    facts, found = tuned("data.label=null", task="text-classification")
    assert facts["float_size_mb"] == pytest.approx(sum(p.numel() for p in bert("Model").parameters()) * 2e-6, rel=0.1)
    assert not any("lora" in name for name, _ in found.named_modules())
    expected = logits_for(adapted.eval(), tokenizer, ["w1 w7 w9"])
    assert torch.dist(logits_for(found, tokenizer, ["w1 w7 w9"]), expected) < 0.1 * expected.norm()


def test_a_checkpoints_own_code_runs_only_when_trusted(monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    with_tokenizer(small.bert(id2label={0: "bad", 1: "good"}))
    Path("float/own.py").write_text(
        "import transformers as hf\n"
        "class OwnConfig(hf.BertConfig):\n    model_type = 'own'\n"
        "class OwnForSequenceClassification(hf.BertForSequenceClassification):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForSequenceClassification": "own.OwnForSequenceClassification"}
    config = json.loads(Path("float/config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    Path("float/config.json").write_text(json.dumps(config))
    assert "trust_remote_code" in small.cli("init", "float").stderr
    small.cli("init", "float", "--trust-remote-code")
    small.cli_json("tune", "config.yaml", *overrides())
    Path("float").rename("gone")
    with pytest.raises(autoq.InputError, match="trust_code=True"):
        autoq.load("out/model")
    assert type(autoq.load("out/model", trust_code=True)).__name__ == "OwnForSequenceClassification"


def test_a_revision_is_asked_of_the_hub(monkeypatch):
    with_tokenizer(small.bert())
    assert "has no revisions" in refusal("model.revision=v2")
    cache = Path("hub/models--some--model")
    (cache / "snapshots").mkdir(parents=True), (cache / "refs").mkdir()
    Path("float").rename(cache / "snapshots" / ("a" * 40))
    (cache / "refs/v2").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent.absolute()))
    settings = overrides("model.huggingface=some/model", "data.label=null")
    assert "cannot load" in small.cli_json("tune", "config.yaml", *settings, status=2)["error"]
    assert small.cli_json("tune", "config.yaml", *settings, "--set", "model.revision=v2")["verdict"] != "missed"


def test_feature_extraction():
    with_tokenizer(small.bert().bert)
    facts, model = tuned()
    assert facts["metric_name"] == "centred_cosine" and 0 < facts["drop"] < 0.01
    assert model(**small.tokens(3, 11)).last_hidden_state.shape == (3, 11, 32)


@pytest.mark.parametrize("untimed", [None])  # it compares two real times
def test_causal_language_modelling():
    with_tokenizer(
        hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        )
    )
    facts, model = tuned("latency.new_tokens=6", task="causal-lm")
    assert 0 < facts["first_token_ms"] < facts["latency_ms"] and "tokens a second" in facts["summary"][1]
    assert {"first_token_ms", "tokens_per_second"} < {*pd.read_csv("out/front.csv")}
    assert pd.read_csv("out/profile.csv")["token_ms"].sum() > 0 and isinstance(served()(["w1 w2"])[0], str)
    assert facts["holdout_rows"] == 5 and facts["float_metric"] == pytest.approx(100, rel=0.1)
    assert model.config.use_cache and model.generation_config.use_cache
    assert model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, min_new_tokens=3).shape == (1, 5)


def test_every_window_opens_as_the_tokenizer_opens_a_text():
    tokenizer = with_tokenizer(hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=100, n_embd=8, n_layer=1, n_head=2)))
    Path("a.txt").write_text("w0 w1 w2 w3 w4 w5 w6")
    task, bos = task_for("causal-lm", "a.txt", max_length=4), tokenizer.cls_token_id
    assert task.batches("holdout")[0]["input_ids"].tolist() == [[bos, 5, 6, 7], [bos, 8, 9, 10]]
    assert task.example()["input_ids"].tolist() == [[bos, 5, 6, 7]]
    assert {int(batch["input_ids"][0, 0]) for batch in task.sample(2)} == {bos}


def test_a_model_with_no_limit_on_its_length_takes_whole_texts():
    with_tokenizer(
        hf.XLNetForSequenceClassification(hf.XLNetConfig(vocab_size=100, d_model=8, d_inner=8, n_layer=1, n_head=2))
    )
    Path("a.csv").write_text(f"text,label\n{sentence(600)},1\n")
    assert task_for("text-classification", "a.csv").batches("holdout")[0]["input_ids"].shape == (1, 602)


def test_real_rows_are_timed_by_default():
    with_tokenizer(model := small.bert())
    pd.DataFrame({"text": [sentence(words) for words in [90, *range(1, 50)]]}).to_csv("a.csv")
    (task := task_for("text-classification", "a.csv", label=None)).adapt_to(model)
    assert [batch["input_ids"].shape for batch in task.timed()] == [(1, words + 2) for words in (6, 16, 26, 36, 46)]


def test_a_runtime_with_no_cache_refuses_to_time_generation():
    with_tokenizer(hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2)))
    assert "cannot generate" in refusal("runtime=onnxruntime")


@pytest.fixture
def pictures():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], id2label={0: "cat", 1: "dog"})
    hf.ResNetForImageClassification(config).save_pretrained("float")
    Path("float/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 16}')
    for name in SPLITS:
        files = [Path(name, ["cat", "Dog"][row % 2], f"{row}.png") for row in range(6)]
        for file in files:
            Path("data", file).parent.mkdir(parents=True, exist_ok=True)
            Image.frombytes("RGB", (20, 20), random.randbytes(1200)).save(Path("data", file))
        pd.DataFrame({"image": files, "label": [0, 1] * 3}).to_csv(f"data/{name}.csv", index=False)


@pytest.mark.parametrize("settings", [[], [f"data.{name}={name}" for name in SPLITS]], ids=["table", "folders"])
def test_image_classification(pictures, settings):
    facts, model = tuned(*settings)
    assert facts["holdout_rows"] == 6 and model(torch.randn(2, 3, 16, 16)).logits.shape == (2, 2)
    file = Path("data/holdout/cat/0.png")
    assert served()([base64.b64encode(file.read_bytes()).decode()]) == served()({"image": [file.read_bytes()]})
    with pytest.raises(autoq.InputError, match="base64"):
        served()([str(file)])


def test_an_unreadable_image_names_its_file_and_row(pictures):
    Path("data/holdout/cat/2.png").write_text("not a picture")
    small.cli("init", "float")
    assert "holdout.csv, row 4: cannot read the image 2.png" in small.cli_json("tune", "config.yaml", status=2)["error"]


def test_a_model_with_no_trained_head_is_refused():
    with_tokenizer(small.bert(id2label={0: "bad", 1: "good"}).bert)
    small.cli("init", "float")
    assert (
        "not trained for"
        in small.cli_json("tune", "config.yaml", "--set", "data.task=text-classification", status=2)["error"]
    )


def _classifier(name, **settings):
    sizes = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.AutoConfig.for_model(name, initializer_range=0.3, **sizes | settings)
    return hf.AutoModelForSequenceClassification.from_config(config).eval()


@pytest.mark.parametrize(
    ("name", "settings", "side", "longest"),
    [
        ("gpt2", {"pad_token_id": 0}, "left", 99),
        ("gpt2", {}, "right", 99),
        ("gpt2", {"pad_token_id": 4}, "right", 99),
        ("roberta", {"pad_token_id": 0, "max_position_embeddings": 8, "intermediate_size": 32}, "right", 7),
    ],
)
def test_a_row_scores_as_it_would_alone_however_its_tokenizer_pads(name, settings, side, longest):
    with_tokenizer(model := _classifier(name, **settings), padding_side=side, model_input_names=NAMES)
    tokenizer = hf.AutoTokenizer.from_pretrained("float")
    for split in SPLITS:
        table = pd.read_csv(f"data/{split}.csv")
        rows = (tokenizer(text, return_tensors="pt", truncation=True, max_length=longest) for text in table["text"])
        table.assign(label=[int(model(**row).logits.argmax()) for row in rows]).to_csv(f"data/{split}.csv")
    assert tuned("latency.sequence_length=6")[0]["float_metric"] == 1


@pytest.mark.parametrize(("file", "message"), [("model.safetensors", "cannot load"), ("tokenizer*", "tokenizer")])
def test_a_broken_checkpoint_is_an_error(file, message):
    with_tokenizer(small.bert(id2label={0: "bad", 1: "good"}))
    small.cli("init", "float")
    for path in Path("float").glob(file):
        path.write_text("cut") if file.startswith("model") else path.unlink()
    assert message in small.cli_json("tune", "config.yaml", status=2)["error"]
