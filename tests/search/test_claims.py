import time

import optuna
import pytest

from autoq import Plan, Trial
from autoq.search import claims
from autoq.search.study import Study, open_storage


@pytest.fixture(params=["s.journal", "sqlite:///s.db"])
def workers(request, monkeypatch):
    """Two on one study, each of which takes the other for another host's."""
    monkeypatch.setattr(claims, "_is_gone", lambda owner: False)
    return [Study(open_storage(request.param), {"model": 1}, False, None) for _ in range(2)]


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def test_a_claim_is_renewed_while_its_trial_is_measured(workers, monkeypatch):
    first, second = workers
    renewals, renew = [], claims._renew
    monkeypatch.setattr(claims, "RENEWAL_SECONDS", 0.01)
    monkeypatch.setattr(claims, "_renew", lambda *args: renewals.append(renew(*args)))
    with first.claimed("plan", 5) as number:
        wait_until(lambda: len(renewals) > 2)
        with second.claimed("plan", 5) as other:
            assert (number, other, second.others_running()) == (0, None, True)
    assert not second.others_running()


def test_a_claim_that_is_not_renewed_lapses_and_its_late_result_is_dropped(workers, monkeypatch):
    first, second = workers
    with first.claimed("plan", 5) as number:
        monkeypatch.setattr(claims, "GRACE_SECONDS", 0)
        monkeypatch.setattr(second._storage, "grace_period", 0, raising=False)
        wait_until(lambda: not second.others_running())
        Study(second._storage, {"model": 1}, False, None)
        assert not first.finish(Trial(number, "torch", "float", Plan({}), distortion=0.0), 1.0)
    assert not second.trials()


def test_a_claim_that_this_process_could_not_release_holds_nothing_up(monkeypatch):
    study = Study(optuna.storages.InMemoryStorage(), {"model": 1}, False, None)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError), study.claimed("plan", 1):
        patch.setattr(study, "_release", lambda number: 1 / 0)
    with study.claimed("plan", 1) as number:
        assert number == 1
