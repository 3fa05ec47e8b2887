"""Each built-in task, from `autoq init` to a model that loads with no second argument."""

import random
import shutil
from pathlib import Path

import pandas as pd
import pytest
import small
import torch
import transformers as hf
from PIL import Image

import autoq

pytestmark = pytest.mark.filterwarnings("ignore")
WORDS = [f"w{number}" for number in range(95)]
QUICK = [
    "--set",
    "objective=size",
    "--set",
    "search.trials=3",
    "--set",
    "tracking.uri=null",
    "--set",
    "budget.absolute=5",
]
NAMES = ["input_ids", "attention_mask"]
SPLITS = "calibration", "validation", "holdout"


def sentence(words=6):
    return " ".join(random.choices(WORDS, k=words))


def with_tokenizer(model, **settings):
    model.save_pretrained("float")
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    hf.BertTokenizer(vocabulary, **settings).save_pretrained("float")


def tuned(*overrides):
    assert small.cli("init", "float").exit_code == 0
    facts = small.cli_json("tune", "config.yaml", *QUICK, *(word for item in overrides for word in ("--set", item)))
    shutil.rmtree("float")
    return facts, autoq.load("out/model")


@pytest.fixture(autouse=True)
def _texts():
    random.seed(0)
    Path("data").mkdir()
    for name in SPLITS:
        rows = [(sentence(3 + row % 5), sentence(), ["bad", "Good"][row % 2]) for row in range(40)]
        pd.DataFrame(rows, columns=["text", "other", "label"]).to_csv(f"data/{name}.csv", index=False)
        Path(f"data/{name}.txt").write_text(sentence(700))


@pytest.mark.parametrize(
    ("overrides", "metric"),
    [([], "accuracy"), (["data.text=[text, other]", "metric=f1"], "f1"), (["data.label=null"], "agreement")],
)
def test_text_classification(overrides, metric):
    with_tokenizer(small.bert(id2label={0: "bad", 1: "good"}))
    facts, model = tuned("data.limit.holdout=30", *overrides)
    assert (facts["metric_name"], facts["holdout_rows"]) == (metric, 30)
    assert model(**small.tokens(3, 11)).logits.shape == (3, 2)


def test_feature_extraction():
    with_tokenizer(small.bert().bert)
    facts, model = tuned()
    assert facts["metric_name"] == "cosine" and 0 < facts["drop"] < 0.01
    assert model(**small.tokens(3, 11)).last_hidden_state.shape == (3, 11, 32)


def test_causal_language_modelling():
    with_tokenizer(
        hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        )
    )
    facts, model = tuned()
    assert facts["holdout_rows"] == 5 and facts["float_metric"] == pytest.approx(100, rel=0.1)
    assert model.config.use_cache and model.generation_config.use_cache
    assert model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, min_new_tokens=3).shape == (1, 5)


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


@pytest.mark.parametrize("overrides", [[], [f"data.{name}={name}" for name in SPLITS]], ids=["table", "folders"])
def test_image_classification(pictures, overrides):
    facts, model = tuned(*overrides)
    assert facts["holdout_rows"] == 6 and model(torch.randn(2, 3, 16, 16)).logits.shape == (2, 2)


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
