"""Logs a delivered model to MLflow, with its own verdict on it. A repeat finds the one that is there."""

import hashlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from mlflow.entities import LoggedModelOutput

from autoq.report import entities
from autoq.report.packaging import NotServable, pack
from autoq.report.result import Result
from autoq.report.store import Store
from autoq.search.setup import Setup
from autoq.storage import folder

_STANDINGS = {
    "current": "Current: this is the model that its run delivers.",
    "picked": "Picked by hand: its run delivers another model.",
    "superseded": "Superseded: its run now delivers another model.",
}


def _name(tune: str, result: Result) -> str:
    """MLflow allows no full stop in it."""
    figures = f"{result.speedup:.1f}x drop {result.drop:.2g}".replace(".", "_")
    return re.sub(r"""[/:.%"']""", " ", f"trial {result.trial} {result.verdict} {figures} [{tune}]")


def _mark(store: Store, model: Any, standing: str, summary: str) -> None:
    own = entities.described(model.tags, f"{_STANDINGS[standing]}\n\n{summary}")
    marks = {"standing": standing, "current": str(standing == "current").lower(), "autoq.summary": summary[:4000]}
    store.client.set_logged_model_tags(model.model_id, own | marks)


def _create(store: Store, run_id: str, name: str, key: str, result: Result, packed: Path) -> Any:
    own = {"verdict": result.verdict, "trial": str(result.trial)}
    client, params = store.client, own | {"runtime": result.runtime}
    model = client.create_logged_model(store.experiment.experiment_id, name, run_id, own | {"autoq.key": key}, params)
    try:
        client.log_model_artifacts(model.model_id, str(packed))
    except BaseException:
        client.delete_logged_model(model.model_id)
        raise
    client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])
    return client.finalize_logged_model(model.model_id, "READY")


def log_model(
    store: Store, run_id: str, child_id: str, tune: str, result: Result, setup: Setup, picked: bool
) -> tuple[str | None, str | None]:
    """The logged model's URI, or else why there is only the saved folder. Its metrics go by way of its trial's run."""
    client, facts = store.client, result.to_dict()
    others = list(store.every(client.search_logged_models, f"source_run_id = '{run_id}'"))
    with tempfile.TemporaryDirectory() as scratch:
        data, packed = Path(scratch, "autoq"), Path(scratch, "packed")
        result.save(data / "model")
        stored = folder.read(data / "model")[0]["data"]["sha256"]
        key = hashlib.sha256(
            json.dumps([result.trial, result.verdict, result.plan.options, stored]).encode()
        ).hexdigest()
        model = next((m for m in others if m.tags.get("autoq.key") == key and m.status == "READY"), None)
        why_not = None
        if model is None:
            try:
                pack(result, setup, data, packed)
                model = _create(store, run_id, _name(tune, result), key, result, packed)
            except NotServable as error:
                client.log_artifacts(run_id, str(data / "model"), f"trial-{result.trial}" if picked else "model")
                why_not = str(error)
    for other in () if picked else others:
        is_same = model and other.model_id == model.model_id
        if not is_same and other.tags.get("standing", "current" * (other.name == "model")) == "current":
            _mark(store, other, "superseded", other.tags.get("autoq.summary", ""))
    if model is None:
        return None, why_not
    current = not picked or model.tags.get("standing") == "current"
    _mark(store, model, "current" if current else "picked", entities.in_markdown(*facts["summary"]))
    figures = {"holdout_drop": result.drop, "holdout_drop_bound": result.drop_bound, "model_trial": result.trial}
    figures |= {f"model_{name}": facts[name] for name in ("speedup", "latency_ms", "size_mb")}
    client.log_batch(child_id, entities.metrics(figures, model.model_id))
    return model.model_uri, None
