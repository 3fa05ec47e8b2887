"""`autoq init`."""

import json
import os
from pathlib import Path

from autoq.config import Config
from autoq.errors import InputError

_SCHEMA = "autoq.schema.json"
_TEMPLATE = """\
# yaml-language-server: $schema={schema}
model:
  {source}
data:
{data}
budget: {budget}  # the largest drop in the metric that you accept
latency: {latency}  # the input that you will serve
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
_TABLES = "CSV, TSV, JSONL or Parquet"
_TEXT, _LABEL = "  text: text  # the column of texts\n", "  label: label  # ids or class names; null if you have none\n"
_TOKENS, _ROWS = "{batch_size: 1, sequence_length: %d}", "{batch_size: 1}"
# The ending of a model's class name, and what follows from it.
_TASKS = {
    "ForSequenceClassification": ("text-classification", ".csv", _TABLES, _TEXT + _LABEL, "{absolute: 0.01}", _TOKENS),
    "ForImageClassification": (
        "image-classification",
        ".csv",
        "tables, or folders of class folders",
        "  image: image  # the column of paths\n" + _LABEL,
        "{absolute: 0.01}",
        _ROWS,
    ),
    "ForCausalLM": ("causal-lm", ".txt", "plain text", "", "{relative: 0.03}", _TOKENS),
    "LMHeadModel": ("causal-lm", ".txt", "plain text", "", "{relative: 0.03}", _TOKENS),
    "Model": ("feature-extraction", ".csv", _TABLES, _TEXT, "{absolute: 0.01}", _TOKENS),
}
_FACTORY = "  # Returns a mapping from calibration, validation and (optionally) holdout to batches.\n  factory: {}"


def _for_factory(name: str, folder: Path) -> tuple[dict[str, str], str]:
    from autoq.quant.storage.sources import function_named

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


def _for_hub(name: str, folder: Path) -> tuple[dict[str, str], str]:
    from autoq.tasks.hub import pretrained

    settings = pretrained(name, "AutoConfig")
    architecture = (settings.architectures or [""])[0]
    ending = next((ending for ending in _TASKS if architecture.endswith(ending)), None)
    source = f"huggingface: {json.dumps(os.path.relpath(name, folder) if os.path.isdir(name) else name)}"
    if ending is None or (ending == "Model" and not hasattr(settings, "vocab_size")):
        fields = {
            "source": source,
            "data": _FACTORY.format('"data.py:data"'),
            "budget": "{relative: 0.01}",
            "latency": _ROWS,
        }
        return fields, f"No built-in task fits {architecture}, so write data.py with a function data(). "
    task, suffix, kinds, columns, budget, latency = _TASKS[ending]
    data = (_FILES.format(task=task, ending=suffix, kinds=kinds) + columns).rstrip()
    latency = latency.replace("%d", str(min(128, getattr(settings, "max_position_embeddings", 128))))
    return {
        "source": source,
        "data": data,
        "budget": budget,
        "latency": latency,
    }, "Point its data section at your files. "


def write_config(model: str, path: Path) -> str:
    """Returns what to do next."""
    if path.exists():
        raise InputError(f"{path} exists; choose another name with --output")
    is_factory = ":" in model and not os.path.isdir(model)
    fields, advice = (_for_factory if is_factory else _for_hub)(model, path.parent)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_TEMPLATE.format(schema=_SCHEMA, **fields), encoding="utf-8")
    (path.parent / _SCHEMA).write_text(json.dumps(Config.model_json_schema(), indent=1), encoding="utf-8")
    return f"Wrote {path}. {advice}Then run: autoq tune {path}"
