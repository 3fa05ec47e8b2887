import random
from pathlib import Path

import pytest

from autoq import tuner
from autoq.report.packaging import pack


@pytest.fixture(autouse=True)
def packed(monkeypatch, unchecked):
    """Each run's model is packed as for MLflow, without the seconds that a store takes."""
    random.seed(0)
    hand_over = tuner._hand_over

    def packing(job, run, *rest):
        result = hand_over(job, run, *rest)
        if job.problem.serving and not Path("packed").exists():
            result.save("packed/data/autoq/model")
            pack(result, run.setup, Path("packed/data/autoq"), Path("packed"))
        return result

    monkeypatch.setattr(tuner, "_hand_over", packing)
    monkeypatch.setattr("mlflow.pyfunc.save_model", lambda *_, **__: None)
