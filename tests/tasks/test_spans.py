"""Entities and answers."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest
import torch
from checkpoints import SPLITS, bert, refusal, sentence, served, tuned, with_tokenizer
from seqeval.metrics import f1_score

from autoq.tasks.answering import overlap

pytestmark = pytest.mark.filterwarnings("ignore")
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


@pytest.mark.parametrize(
    ("found", "wanted", "score"), [("The Cat!", "cat", 1), ("big red cat", "a red dog", 0.4), ("", "", 1), ("", "x", 0)]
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
