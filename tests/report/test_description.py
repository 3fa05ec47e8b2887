import pytest

from autoq.report.description import described, in_markdown
from autoq.storage import migrations

NOTE = "mlflow.note.content"
OLD = in_markdown("Observed: trial 1 runs at 2.00× the speed of eager float.", "Its median latency is 3 ms.", "Fused.")
NEW = in_markdown("Certified: trial 5 runs at 3.00× the speed of eager float.", "Its median latency is 2 ms.")


@pytest.mark.parametrize(
    ("edited", "kept"),
    [
        (OLD, ""),
        (f"Before.\n\n{OLD}\n\n- After.", "Before.\n\n\n\n- After."),
        (OLD.replace("- Fused.", "Ask the team.\n- Fused."), "Ask the team."),
        (
            OLD.replace("3 ms.", "3 ms. Too slow for the shop, so try a smaller model next."),
            "Too slow for the shop, so try a smaller model next.",
        ),
        (OLD.replace("trial 1 runs", "trial 1 (in staging) runs"), "(in staging)"),
        (OLD.replace("\n", "\r\n") + "\r\nMine", "Mine"),
        ("All mine.", "All mine."),
    ],
)
def test_the_new_verdict_comes_first_and_a_users_words_stay(edited, kept):
    once = described(described({}, OLD) | {NOTE: edited}, NEW)
    assert once[NOTE] == f"{NEW}\n\n{kept}".rstrip() == described(once, NEW)[NOTE]


def test_a_long_description_loses_autoqs_details_and_none_of_the_users():
    found = described({NOTE: "x" * 4830}, NEW)[NOTE]
    assert found == NEW.splitlines()[0] + "\n\n" + "x" * 4830


def test_the_first_releases_verdict_is_known_for_autoqs():
    tags = migrations.RUN_TAGS.upgraded({"mlflow.runName": "Net: observed, 2×", NOTE: f"{OLD}\n\nMine."}, 1, "a run")
    assert described(tags, NEW)[NOTE] == f"{NEW}\n\nMine." and tags["autoq.name"] == "Net: observed, 2×"
