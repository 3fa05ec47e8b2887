from pathlib import Path

import pytest

import autoq
from autoq.tasks.conll import read_conll

SENTENCES = [(("#tag", "Ulm", "7", "#"), ("O", "B-LOC", "O", "O")), (("1999", "O"), ("O", "B-PER"))]


def read(content, text="tokens", label="tags"):
    Path("a.conll").write_text(content)
    sentences = read_conll(Path("a.conll"), {"O", "B-LOC", "B-PER"}.__contains__, text, label)
    return [(sentence.words, sentence.tags) for sentence in sentences]


def written(line, comment=""):
    lines = [
        [line.format(n=n, word=word, tag=tag) + "\n" for n, (word, tag) in enumerate(zip(*sentence, strict=True), 1)]
        for sentence in SENTENCES
    ]
    return "\n".join(comment + "".join(sentence) for sentence in lines)


@pytest.mark.parametrize(
    ("line", "comment"),
    [
        ("{word} {tag}", ""),
        ("news-7 {word} {tag}", ""),
        ("{word} NN B-NP {tag}", "# id = 1\n"),
        ("{word} _ _ {tag}", "# id 5a9 domain=en\n"),
        ("{n}\t{word}\t{tag}", "#\tfrom here\t[2009]\n"),
        ("{n} {word} {tag} - -", "# text = O a b\n"),
        ("{n}\t{word}\t_\t{tag}\t_\t_\t0\troot\t_\t_", "#newdoc\n1-2\tzum" + "\t_" * 8 + "\n"),
        ("doc/1 0 {n} {word} NN {tag}", ""),
        ("{tag}\t{word}", ""),
    ],
)
def test_words_and_tags_are_found_in_every_layout(line, comment):
    assert read(written(line, comment)) == SENTENCES
    assert read(written(line, comment), label=None) == [(words, None) for words, _ in SENTENCES]


def test_a_word_between_tabs_may_hold_a_space_and_a_tag_may_be_an_id():
    assert read("1\tNew York\t3\n2\tis\t0\n") == [(("New York", "is"), ("3", "0"))]


def test_two_columns_of_tags_need_a_choice():
    with pytest.raises(autoq.InputError, match=r"the columns \[3, 4\] all hold tags"):
        read(nested := written("{n}\t{word}\t{tag}\tO"))
    assert read(nested, text="2", label="3") == SENTENCES


@pytest.mark.parametrize(
    ("content", "message"),
    [("a O\nb O\nNew York B-LOC\n", "line 3: it has 3 columns"), ("a\nb\n", "no tag"), ("1 a\n2 b\n", "no tag")],
)
def test_a_line_that_does_not_fit_is_named(content, message):
    with pytest.raises(autoq.InputError, match=message):
        read(content)
