import csv
import io
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import autoq
from autoq.tasks.tables import read_table

ROWS = [["NA", "1"], ["null", "0"], ['say "hi", twice', "1"], ["crème; brûlée", "0"], ["007", "1"]]


def read(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(Path(name), ["text", "label"]).to_numpy().tolist()


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", lambda t: t.to_csv(index=False)),
        ("a.CSV", lambda t: "\ufeff" + t.to_csv(index=False, sep=";", lineterminator="\r\n")),
        ("a.csv", lambda t: "Reviews, 2024\n\n" + t.rename(columns=str.upper).to_csv(quoting=1) + ",,\n\n"),
        ("a.tsv", lambda t: t.to_csv(index=False, sep="\t")),
        ("a.tsv", lambda t: "text\tlabel\n\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)),
        ("a.jsonl", lambda t: t.astype({"label": int}).to_json(orient="records", lines=True)),
        ("a.json", lambda t: t.to_json(orient="records", lines=True)),
        ("a.json", lambda t: t.to_json(orient="records", indent=1)),
        ("a.json", lambda t: t.to_json(orient="table")),
        ("a.parquet", lambda t: t.assign(text=t["text"].map(str.encode)).to_parquet()),
        ("a.parquet", lambda t: t.astype({"label": int}).to_parquet()),
    ],
)
def test_every_form_of_a_file_gives_the_same_rows(name, write):
    assert read(name, write(pd.DataFrame(ROWS, columns=["text", "label"]))) == ROWS


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_a_lone_quote_mark_stays_text(name, separator):
    rows = [['"', "1"], ["plain", "0"], ['ends so"', "1"], ['" opens', "0"], ["last", "1"]]
    assert read(name, "\n".join(map(separator.join, [["text", "label"], *rows]))) == rows


@given(st.lists(st.text('ab,;\t"\r\n 1', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",\t;"))
@example(["hi tom,\nthanks", "x" * 200_000 + "\n,"], ",")
def test_a_well_formed_file_is_read_as_it_was_written(texts, separator):
    rows = [[text, "1"] for text in texts]
    csv.writer(file := io.StringIO(), delimiter=separator).writerows([["text", "label"], *rows])
    try:
        assert read("a.csv", file.getvalue()) == rows
    except autoq.InputError as error:
        assert separator == "\t" and "either one row or" in str(error)


def test_a_tsv_without_quoting_keeps_its_rows_and_its_quote_marks():
    rows = [['"It opens', "1"], ['a 12" disc', "0"], ['"whole"', "0"], ['and closes"', "1"]]
    for kept in rows, [rows[0], rows[3], rows[1]]:  # the second is well formed, but no writer leaves a mark bare
        assert read("a.tsv", "\n".join(map("\t".join, [["text", "label"], *kept]))) == kept


def test_the_header_of_a_joined_file_is_no_row():
    assert read("a.csv", "text,label\na,1\ntext,label\nb,0\n") == [["a", "1"], ["b", "0"]]


def test_a_dot_names_a_field_of_a_column():
    table = pd.DataFrame({"translation": [{"en": "yes", "de": "ja"}, {"en": "no", "de": "nein"}]})
    table.to_parquet("a.parquet"), table.to_csv("a.csv")
    for file in map(Path, ["a.parquet", "a.csv"]):
        assert list(read_table(file, ["translation.de"])["translation.de"]) == ["ja", "nein"]
    with pytest.raises(autoq.InputError, match=r'row 1: .* name one, as in "translation\.de"'):
        read_table(Path("a.parquet"), ["translation"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "txet,label\nx,1\n", 'a.csv has no column "text"; nearest: "txet"'),
        ("a.csv", "text,label\nx,1\n\ny\n", 'a.csv, row 4: "label" is empty'),
        ("a.csv", "text,label\nx,y,1\n", "a.csv, row 2: 3 fields"),
        ("a.csv", "text,label,label\nx,1,0\n", '2 columns named "label"'),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", b"text,label\n\xe9,1\n", "not UTF-8"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text": "y"}\n', 'a.jsonl, row 2: "label" is empty'),
        ("a.jsonl", '{"text": \n', "a.jsonl, row 1: not valid JSON"),
        ("a.jsonl", '{"text": ["x"], "label": 1}\n', 'a.jsonl, row 1: "text" holds a list'),
        ("a.json", '[{"text": "x", "label": 1},', "a.json is not valid JSON"),
        ("a.tsv", 'text\tlabel\n"a\t1\nb\t0\nc"\t1\n', "a.tsv, row 2: a quote mark opens there and closes on line 4"),
        ("a.csv", 'text,label\n"two\nlines",1\n"bad" mark,0\n', "a.csv, row 2: .* over several lines"),
        ("a.parquet", "no", "cannot be read as Parquet"),
    ],
)
def test_a_bad_file_is_named_with_its_row(name, content, message):
    with pytest.raises(autoq.InputError, match=message):
        read(name, content)
