"""Entities and answers."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from checkpoints import (
    SPLITS,
    bert,
    class_label,
    refusal,
    sentence,
    served,
    task_for,
    tuned,
    with_tokenizer,
    write_hub_parquet,
)
from seqeval.metrics import f1_score

import autoq
from autoq.tasks.answering import overlap
from autoq.tasks.base import Row

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("untimed")]
TAGS = ["O", "B-PER", "I-PER", "B-LOC"]


@pytest.fixture
def tagged():
    """Some words are several tokens, and the tags are the model's but for a third."""
    tokenizer = with_tokenizer(model := bert("ForTokenClassification", id2label=dict(enumerate(TAGS))))
    Path("data").mkdir()
    for name in SPLITS:
        rows = []
        for _ in range(20):
            words = [*sentence(random.randint(2, 6)).split(), "w1-w2", "#"]
            inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
            ids = model(**inputs).logits[0].argmax(1)
            found = [TAGS[ids[inputs.word_ids().index(word)]] for word in range(len(words))]
            rows.append((words, [random.choice(TAGS) if random.random() < 0.3 else tag for tag in found], found))
        lines = ["".join(f"{word} NN {tag}\n" for word, tag in zip(*row[:2], strict=True)) for row in rows]
        Path(f"data/{name}.conll").write_text("-DOCSTART- -X- O\n\n# id = 1\n" + "\n".join(lines), newline="\r\n")
        table = pd.DataFrame(rows, columns=["tokens", "tags", "found"])
        table.to_csv(f"data/{name}.csv"), table.to_parquet(f"data/{name}.parquet")
    return f1_score(list(table["tags"]), list(table["found"]))


@pytest.mark.parametrize("settings", [[], ["data.validation=validation.csv", "data.holdout=holdout.parquet"]])
def test_token_classification(tagged, settings):
    facts, _ = tuned(*settings, task="token-classification")
    assert 0.2 < tagged < 0.9 and facts["float_metric"] == pytest.approx(tagged)
    text = "w1 w2,  w3 w4 w5 w6"
    [entities] = served()([text])
    assert entities and all(text[own["start"] : own["end"]] == own["text"] for own in entities)


def test_tags_are_checked_and_may_be_left_out(tagged):
    with Path("data/holdout.conll").open("a") as file:
        file.write("\nw1 B-ORG\n")
    assert 'the label "B-ORG" is neither' in refusal()
    Path("config.yaml").unlink()
    assert tuned("data.label=null")[0]["float_metric"] == 1


def by_token(input_ids, **_):
    """A tagger by which w0, w4 and so on have the first tag, w1 the second, and so on."""
    return SimpleNamespace(logits=torch.eye(4)[(input_ids - 5) % 4])


by_token.named_modules = list


def test_tag_ids_in_another_order_are_matched_by_name_or_refused():
    with_tokenizer(bert("ForTokenClassification", id2label=dict(enumerate(TAGS))))
    order, columns = (
        ["O", "B-LOC", "B-PER", "I-PER"],
        {"text": [["w0", "w1", "w2", "w3"]] * 9, "label": [[0, 2, 3, 1]] * 9},
    )
    write_hub_parquet("named.parquet", columns, label={"feature": class_label(*order), "_type": "List"})
    pd.DataFrame(columns).to_parquet("bare.parquet")
    for task in (
        task_for("token-classification", "named.parquet"),
        task_for("token-classification", "bare.parquet", classes=order),
    ):
        assert task.rows("holdout")[0].label == [0, 1, 2, 3]
        task.adapt_to(by_token)
    (task := task_for("token-classification", "bare.parquet")).rows("holdout")
    with pytest.raises(autoq.InputError, match=r"bare\.parquet: its label ids seem to be in another order"):
        task.adapt_to(by_token)


def test_a_tagger_with_unnamed_classes_takes_the_files_names():
    with_tokenizer(bert("ForTokenClassification", num_labels=4))
    write_hub_parquet("a.parquet", {"text": [["w1"]], "label": [[3]]}, label=[class_label(*TAGS)])
    (task := task_for("token-classification", "a.parquet")).rows("validation")
    assert task.model().config.id2label == dict(enumerate(TAGS))


def test_served_entities_are_those_of_the_judged_words():
    with_tokenizer(bert("ForTokenClassification", id2label=dict(enumerate(["O", "B-X", "L-X", "U-X"]))))
    Path("a.conll").write_text("w3-w7 U-X\nw0 O\n")
    (task := task_for("token-classification", "a.conll")).adapt_to(by_token)
    [entities] = task.answer(by_token, [Row("", ("w3 w7 w4-w3 w1 \u200b w2 w0",))])
    assert [entity["text"] for entity in entities] == ["w3", "w7", "w1 \u200b w2"]


@pytest.mark.parametrize(
    ("context", "answers", "message"),
    [
        (None, [{"text": "a"}], '"context" is empty'),
        ("a", [{"text": None}], "expected an answer"),
        ("a", None, "expected an"),
    ],
)
def test_a_null_in_squad_is_no_text(context, answers, message):
    with_tokenizer(bert("ForQuestionAnswering"))
    paragraph = {"context": context, "qas": [{"question": "w1", "answers": answers}]}
    Path("a.json").write_text(json.dumps({"data": [{"paragraphs": [paragraph]}]}))
    with pytest.raises(autoq.InputError, match=f"a.json, question 1: {message}"):
        task_for("question-answering", "a.json").rows("holdout")


def test_the_hubs_answers_survive_a_csv_and_flat_json():
    with_tokenizer(bert("ForQuestionAnswering"))
    answers = {"text": np.array(["w2", "w2 w3"], object), "answer_start": np.array([0, 0], "int32")}
    table = pd.DataFrame([{"question": "w1", "context": "w2 w3", "label": answers}])
    table.to_parquet("a.parquet"), table.to_csv("a.csv"), table.to_json("a.json", orient="records", lines=True)
    for file in "a.parquet", "a.csv", "a.json":
        assert task_for("question-answering", file, text=["question", "context"]).rows("holdout")[0].label == (
            "w2",
            "w2 w3",
        )


@pytest.mark.parametrize(
    ("found", "wanted", "score"),
    [
        ("The Cat!", "cat", 1),
        ("big red cat", "a red dog", 0.4),
        ("", "", 1),
        ("", "x", 0),
        ("《北京》", "北京大学", 2 / 3),
    ],
)
def test_answers_are_compared_as_squad_does(found, wanted, score):
    assert overlap(found, wanted) == pytest.approx(score)


def best_span(model, tokenizer, question, context):
    """By trying every one."""
    inputs = tokenizer(question, context, return_tensors="pt")
    output, words, first = model(**inputs), context.split(), inputs.sequence_ids().index(1)
    spans = [(i, j) for i in range(len(words)) for j in range(i, len(words))]
    i, j = max(spans, key=lambda own: output.start_logits[0, first + own[0]] + output.end_logits[0, first + own[1]])
    return " ".join(words[i : j + 1])


@pytest.mark.parametrize("table", [False, True])
@torch.no_grad()
def test_question_answering(table):
    tokenizer = with_tokenizer(model := bert("ForQuestionAnswering"))
    Path("data").mkdir()
    for name in SPLITS:
        contexts, rows = [sentence(random.randint(8, 14)) for _ in range(8)], []
        for row in range(16):
            question, context = sentence(3), contexts[row // 2]
            rows.append(
                (question, context, ["zzz", best_span(model, tokenizer, question, context) if row % 4 else "y"])
            )
        asked = [{"context": c, "qas": [{"question": q, "answers": [{"text": t} for t in a]}]} for q, c, a in rows]
        Path(f"data/{name}.json").write_text(json.dumps({"data": [{"paragraphs": asked}]}))
        pd.DataFrame(rows, columns=["question", "context", "label"]).to_json(
            f"data/{name}.jsonl", orient="records", lines=True
        )
    facts, _ = tuned(*["data.holdout=holdout.jsonl"] * table, task="question-answering")
    assert (facts["float_metric"], facts["holdout_rows"]) == (0.75, 16)
    context = sentence(900)  # in several windows
    [answer] = served()([{"context": context, "question": "w1 w2"}])
    assert answer["answer"] == context[answer["start"] : answer["end"]] != ""
