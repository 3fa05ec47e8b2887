import pytest
from checkpoints import bert, class_label, task_for, with_tokenizer, write_hub_parquet

import autoq
from autoq.tasks.classes import Classes

SENTIMENTS = ["NEGATIVE", "POSITIVE"]
STARS = ["1", "2", "3"]


def ids(names, labels, meanings=(), **options):
    meanings = meanings if isinstance(meanings, dict) else {str(index): name for index, name in enumerate(meanings)}
    return Classes(dict(enumerate(names)), meanings).ids(labels, "row {}".format, **options)


@pytest.mark.parametrize(
    ("names", "labels", "meanings", "expected"),
    [
        (SENTIMENTS, ["1", "0.0", " positive", "Negative"], (), [1, 0, 1, 0]),
        (["goldfish", "tench, Tinca tinca"], ["tinca_tinca"], (), [1]),
        (["true", "false"], ["True", "False"], (), [0, 1]),
        (STARS, ["3.0", "1.0"], (), [2, 0]),
        (STARS, ["1", "2"], {"1": "1", "2": "2"}, [0, 1]),
        (SENTIMENTS, ["0", "1"], ["positive", "negative"], [1, 0]),
        (SENTIMENTS, ["0", "1"], ["pos", "neg"], [1, 0]),
        (SENTIMENTS, ["0", "1"], ["0", "1"], [0, 1]),
        (SENTIMENTS, ["n01", "negative"], {"n01": "POSITIVE"}, [1, 0]),
        (["LABEL_0", "LABEL_1"], ["0", "1"], ["spam", "ham"], [0, 1]),
        (["cat", "dog", "fox"], ["0", "1"], ["dog", "fox"], [1, 2]),
        ([*"abcdefghi", "crane", "crane"], ["9", "10"], [*"abcdefghi", "crane", "crane2"], [9, 10]),
    ],
)
def test_a_label_finds_the_models_class(names, labels, meanings, expected):
    assert ids(names, labels, meanings) == expected


@pytest.mark.parametrize(
    ("names", "labels", "meanings", "message"),
    [
        (SENTIMENTS, ["1", "postive"], (), r'row 1: the label "postive".*nearest: "POSITIVE"'),
        (["crane", "crane"], ["crane"], (), "could be any of"),
        (STARS, ["1", "2"], (), "both ids and names"),
        (SENTIMENTS, ["0"], ["good", "bad"], 'stands for "good", which is no class'),
        (["carpet", "dog", "fox"], ["0"], ["car", "dog"], 'stands for "car"'),
        (SENTIMENTS, ["-1"], SENTIMENTS, "marks a row that has none"),
    ],
)
def test_a_label_in_doubt_is_refused(names, labels, meanings, message):
    with pytest.raises(autoq.InputError, match=message):
        ids(names, labels, meanings)


def test_a_folders_number_is_a_name():
    assert ids(STARS, ["1", "2"], are_names=True) == [0, 1]


def test_a_parquet_files_class_names_reorder_its_ids():
    settings = {"id2label": dict(enumerate("abc")), "problem_type": "multi_label_classification"}
    with_tokenizer(bert("ForSequenceClassification", **settings))
    lists = {"feature": class_label(*"cab"), "_type": "Sequence"}
    write_hub_parquet("a.parquet", {"text": ["w1", "w2"], "label": [[0, 1], []]}, label=lists)
    assert [row.label for row in task_for("text-classification", "a.parquet").rows("holdout")] == [[1, 0, 1], [0, 0, 0]]
