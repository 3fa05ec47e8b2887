"""Tiny checkpoints in the folder "float", and a run on them from `autoq init` to a model that loads by itself."""

import json
import random
import shutil
from pathlib import Path

import pandas as pd
import pyarrow
import small
import transformers as hf
from pyarrow import parquet

import autoq
from autoq.config import Config
from autoq.tasks.base import task_class
from autoq.tasks.hub import Checkpoint
from autoq.tasks.serving import _load_pyfunc

WORDS = [f"w{number}" for number in range(95)]
SPLITS = "calibration", "validation", "holdout"
QUICK = ["objective=size", "search.trials=2", "tracking.uri=null", "budget.absolute=99", "space=[{mode: dynamic}]"]


def sentence(words=6):
    return " ".join(random.choices(WORDS, k=words))


def with_tokenizer(model, **settings):
    model.save_pretrained("float")
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    (tokenizer := hf.BertTokenizer(vocabulary, **settings)).save_pretrained("float")
    return tokenizer


def bert(kind, **settings):
    config = small.bert(initializer_range=0.3, **settings).config
    return getattr(hf, f"Bert{kind}")(config).eval()


def embedder():
    """One whose pooling, further layer, normalization and prompts all matter."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    with_tokenizer(bert("Model"))
    modules = [Transformer("float"), Pooling(32, "cls"), Dense(32, 24), Normalize()]
    model = SentenceTransformer(modules=modules, prompts={"query": "w1 w2 ", "document": "w3 "}, device="cpu")
    model.save("float", create_model_card=False)
    return model.eval()


def write_tables(make, rows=24):
    Path("data").mkdir(exist_ok=True)
    for name in SPLITS:
        (table := pd.DataFrame([make(row) for row in range(rows)])).to_csv(f"data/{name}.csv", index=False)
    return table


def overrides(*settings):
    return [word for item in (*QUICK, *settings) for word in ("--set", item)]


def tuned(*settings, task=None):
    assert small.cli("init", "float").exit_code == 0
    assert task is None or f"task: {task}\n" in Path("config.yaml").read_text()
    facts = small.cli_json("tune", "config.yaml", *overrides(*settings))
    shutil.rmtree("float")
    return facts, autoq.load("out/model")


def task_for(name, file, **data):
    """The task by itself, with one file for every split."""
    data = {"task": name, **dict.fromkeys(SPLITS, file), **data}
    config = Config.model_validate({"model": {"huggingface": "float"}, "data": data})
    return task_class(name)(config, Checkpoint("float"))


def write_hub_parquet(file, columns, **features):
    """With the description of its columns that the datasets library stores."""
    description = json.dumps({"info": {"features": features}})
    parquet.write_table(pyarrow.table(columns).replace_schema_metadata({"huggingface": description}), file)


def class_label(*names):
    return {"names": names, "_type": "ClassLabel"}


def refusal(*settings):
    Path("config.yaml").unlink(missing_ok=True)
    small.cli("init", "float")
    return small.cli_json("tune", "config.yaml", *overrides(*settings), status=2)["error"]


def served():
    """The last run's model as MLflow serves it. It needs the fixture `packed`."""
    return _load_pyfunc("packed/data/autoq").predict
