"""Logs a delivered model to MLflow, with its own verdict on it. A repeat finds the one that is there."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from mlflow.entities import LoggedModelOutput

from autoq.report import entities, names
from autoq.report.description import described, in_markdown
from autoq.report.packaging import NotServable, pack
from autoq.report.result import Result
from autoq.report.store import Store
from autoq.search.setup import Setup
from autoq.storage import folder, migrations

_STANDINGS = {
    "current": "Current: this is the model that its run delivers.",
    "picked": "Picked by hand: its run delivers another model.",
    "superseded": "Superseded: its run now delivers another model.",
}


def _mark(store: Store, model: Any, standing: str) -> None:
    """Its figures stay as they were logged, since MLflow lets neither its name nor its metrics be replaced."""
    tags = described(model.tags, f"{_STANDINGS[standing]}\n\n{model.tags.get('autoq.summary', '')}")
    tags |= {"standing": standing, "current": str(standing == "current").lower()}
    # Lists of models show no tag but this one, as "Logged from".
    tags["mlflow.source.name"] = f"{standing}, by autoq"
    store.client.set_logged_model_tags(model.model_id, tags)


def _checksum(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _create(store: Store, run_id: str, name: str, keys: dict[str, str], result: Result, packed: Path) -> Any:
    client, own = store.client, {"verdict": result.verdict, "trial": str(result.trial)}
    tags = own | keys | {"autoq.summary": in_markdown(*result.to_dict()["summary"])[:4000]}
    model = client.create_logged_model(
        store.experiment.experiment_id, name, run_id, tags, own | {"runtime": result.runtime}
    )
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
    figures = {"holdout_drop": result.drop, "holdout_drop_bound": result.drop_bound, "model_trial": result.trial}
    figures |= {f"model_{name}": facts[name] for name in ("speedup", "latency_ms", "size_mb")}
    others = list(store.every(client.search_logged_models, f"source_run_id = '{run_id}'"))
    with tempfile.TemporaryDirectory() as scratch:
        data, packed = Path(scratch, "autoq"), Path(scratch, "packed")
        result.save(data / "model")
        stored = folder.read(data / "model")[0]["data"]["sha256"]
        key = _checksum(result.trial, result.verdict, result.plan.options, stored, migrations.MANIFEST.version)
        keys = {"autoq.key": key, "autoq.figures": _checksum(figures)}
        same = [m for m in others if m.tags.get("autoq.key") == key and m.status == "READY"]
        if picked:
            same.sort(key=lambda m: m.tags.get("standing") != "current")
        else:  # the run shows the figures of this timing, and its model must show no others
            same = [m for m in same if m.tags["autoq.figures"] == keys["autoq.figures"]]
        model = next(iter(same), None)
        why_not = None
        if model is None:
            try:
                pack(result, setup, data, packed)
                model = _create(store, run_id, names.logged_model(result, tune), keys, result, packed)
            except NotServable as error:
                client.log_artifacts(run_id, str(data / "model"), f"trial-{result.trial}" if picked else "model")
                why_not = str(error)
    for other in () if picked else others:
        is_same = model and other.model_id == model.model_id
        if not is_same and other.tags.get("standing", "current") == "current":
            _mark(store, other, "superseded")
    if model is None:
        return None, why_not
    _mark(store, model, "picked" if picked and model.tags.get("standing") != "current" else "current")
    if not model.metrics:
        store.log(child_id, metrics=entities.metrics(figures, model_id=model.model_id))
    return model.model_uri, None
