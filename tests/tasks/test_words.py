import pytest

from autoq.tasks.words import WordSplitter


@pytest.mark.parametrize(
    ("data", "text", "words"),
    [
        (["Ulm"], "Paris, (New-York).", "Paris , ( New - York ) ."),
        (["well-known", "3.5", "O'Neil"], "Ulm-Ost's U.S. 2.5.", "Ulm-Ost 's U.S. 2.5 ."),
        (["京", "我"], "我从京 去iPhone了。", "我 从 京 去 iPhone 了 。"),
        (["東京", "へ"], "東京 へ 行く。", "東京 へ 行く 。"),
        (["東京", "へ"], "東京へ", "東 京 へ"),
        (["दिल्ली"], "दिल्ली में।", "दिल्ली में ।"),
    ],
)
def test_a_text_is_split_as_the_data_was(data, text, words):
    assert [text[start:end] for start, end in WordSplitter.like(data).spans(text)] == words.split()
