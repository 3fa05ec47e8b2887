import jiwer
import pytest

from autoq.measure.metrics.texts import Cer, Wer
from autoq.measure.outputs import Head


def rate(metric, wanted, heard):
    metric = metric().reading(Head(outputs=()))
    return metric.total(metric.rows(heard, wanted))


def test_spaced_text_scores_as_in_jiwer():
    wanted, heard = ["the cat sat", "on a mat", "yes", ""], ["the cap sat down", "ona mat", "", "um"]
    assert rate(Wer, ["The cat, sat.", *wanted[1:]], heard) == pytest.approx(jiwer.wer(wanted, heard))
    assert rate(Cer, wanted, heard) == pytest.approx(jiwer.cer(wanted, heard))


@pytest.mark.parametrize("metric", [Wer, Cer])
@pytest.mark.parametrize(
    ("wanted", "heard", "expected"),
    [
        ("我去北京。", "我 去 南 京", 1 / 4),
        ("すしをたべる", "すしたべる", 1 / 6),
        ("ไปตลาด", "ไปตลาม", 1 / 6),
        ("ACGT" * 10, "ACGT" * 9 + "ACGA", 1 / 40),
    ],
)
def test_text_without_spaces_is_scored_by_characters(metric, wanted, heard, expected):
    assert rate(metric, [wanted], [heard]) == pytest.approx(expected)


def test_a_latin_word_among_characters_counts_once():
    assert rate(Wer, ["我用iPhone了"], ["我用ipad了"]) == 1 / 4
