import logging
import time
from pathlib import Path

import pytest
import small

import autoq
from autoq.measure import waiting

pytestmark = pytest.mark.filterwarnings("ignore")


def trials(count):
    return small.tuner(storage="s.journal", trials=count).tune().trials


@pytest.mark.parametrize("appended_to", [False, True])
def test_a_study_goes_on_after_a_write_that_was_cut_short(appended_to):
    first = trials(3)
    *lines, last = Path("s.journal").read_bytes().splitlines(keepends=True)
    Path("s.journal").write_bytes(b"".join([*lines, last[:30], last] if appended_to else [*lines, last, last[:30]]))
    Path("s.journal.lock").symlink_to("s.journal")
    assert trials(4)["distortion"][:3].equals(first["distortion"])


def test_a_study_needs_no_links_and_no_user_name(monkeypatch):
    monkeypatch.setattr("os.symlink", lambda *_: pytest.fail("a link was made"))
    monkeypatch.setattr("getpass.getuser", lambda: {}["no name"])
    assert len(trials(2)) == 2


def test_a_file_that_is_no_journal_is_left_alone():
    Path("s.journal").write_text("precious")
    with pytest.raises(autoq.InputError, match="no journal"):
        trials(2)
    assert Path("s.journal").read_text() == "precious"


def test_a_full_disk_is_a_clear_error(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(autoq.InputError, match=r"cannot write s\.journal: No space left"):
        trials(2)


def test_only_a_long_wait_says_what_it_is_for(monkeypatch, caplog):
    with waiting.waiting_for("nothing"):
        monkeypatch.setattr(waiting, "PATIENCE", 0.01)
    with caplog.at_level(logging.WARNING), waiting.waiting_for("the lock"):
        for _ in range(500):
            time.sleep(0.01 * (not caplog.messages))
    assert caplog.messages == ["Waiting for the lock."]
