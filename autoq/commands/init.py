"""`autoq init`."""

import json
import os
from pathlib import Path
from textwrap import indent

from autoq.config import TASKS, Config
from autoq.errors import InputError

_SCHEMA = "autoq.schema.json"
_TEMPLATE = """\
# yaml-language-server: $schema={schema}
model:
  {source}
data:
{data}
budget: {budget}  # the largest drop in the metric that you accept
latency: {latency}  # the size of the requests that you will serve
search: {{trials: 30, timeout: 600}}  # seconds, verdict included
runtime: torch  # or onnxruntime, openvino, auto
tracking: {{uri: auto}}  # where MLflow's own settings point, or else mlflow.db
output: out
"""
_FILES = """\
  task: {task}
  root: data  # the folder of the three below: {kinds}
  calibration: calibration{ending}  # a few hundred rows of typical input
  validation: validation{ending}  # guides the search
  holdout: holdout{ending}  # judges the result; leave it out to use half of validation
"""
_ROWS = "{batch_size: 1}"
_FACTORY = "  # Returns a mapping from calibration, validation and (optionally) holdout to batches.\n  factory: {}"


def _for_factory(name: str, folder: Path) -> tuple[dict[str, str], str]:
    from autoq.models.sources import function_named

    function = function_named(name)
    place, _, attribute = name.rpartition(":")
    place = os.path.relpath(place, folder) if place.endswith(".py") else place
    beside = [
        key
        for key, value in getattr(function, "__globals__", {}).items()
        if callable(value) and not isinstance(value, type)
    ]
    data = next(
        (key for key in beside if key != attribute and key.endswith(("data", "splits", "batches", "loaders"))), None
    )
    fields = {
        "source": f"factory: {json.dumps(f'{place}:{attribute}')}",
        "data": _FACTORY.format(json.dumps(f"{place}:{data or 'data'}")),
        "budget": "{relative: 0.01}",
        "latency": _ROWS,
    }
    return fields, "" if data else f"Add a function data() to {place} that returns your batches. "


def _for_hub(name: str, folder: Path, trust_remote_code: bool) -> tuple[dict[str, str], str]:
    from autoq.tasks.base import task_class
    from autoq.tasks.hub import Checkpoint

    checkpoint = Checkpoint(name, None, trust_remote_code)
    source = f"huggingface: {json.dumps(os.path.relpath(name, folder) if os.path.isdir(name) else name)}"
    source += "\n  trust_remote_code: true" * trust_remote_code
    if not (task := next((own for own in TASKS if task_class(own).fits(checkpoint)), None)):
        fields = {"data": _FACTORY.format('"data.py:data"'), "budget": "{relative: 0.01}", "latency": _ROWS}
        advice = f"No built-in task fits {checkpoint.architecture}, so write data.py with a function data(). "
        return fields | {"source": source}, advice
    own, tokens = task_class(task).template_for(checkpoint), checkpoint.positions
    data = (_FILES.format(task=task, ending=own.suffix, kinds=own.kinds) + indent(own.columns, "  ")).rstrip()
    latency = own.latency.replace("HALF", str(min(64, tokens // 2)))
    fields = {"source": source, "data": data, "budget": own.budget, "latency": latency}
    return fields, "Point its data section at your files. "


def write_config(model: str, path: Path, trust_remote_code: bool = False) -> str:
    """Returns what to do next."""
    if path.exists():
        raise InputError(f"{path} exists; choose another name with --output")
    is_factory = ":" in model and not os.path.isdir(model)
    fields, advice = _for_factory(model, path.parent) if is_factory else _for_hub(model, path.parent, trust_remote_code)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_TEMPLATE.format(schema=_SCHEMA, **fields), encoding="utf-8")
    (path.parent / _SCHEMA).write_text(json.dumps(Config.model_json_schema(), indent=1), encoding="utf-8")
    return f"Wrote {path}. {advice}Then run: autoq tune {path}"
