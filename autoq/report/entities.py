"""autoq's figures and words in MLflow's forms."""

import math
import re
import time
from collections.abc import Mapping
from typing import Any

from mlflow.entities import Metric, Param, RunTag

from autoq.report.text import markdown

DESCRIPTION = "mlflow.note.content"
_OURS = "autoq.description"
_LONGEST = 4900  # of a tag, in the oldest stores
_UNMARKED = re.compile(r"^\*\*(Certified|Observed|Missed): .*\*\*\n(\n- .*)*")


def metrics(values: Mapping[str, Any], model_id: str | None = None) -> list[Metric]:
    now, known = int(time.time() * 1000), {key: v for key, v in values.items() if v is not None and math.isfinite(v)}
    return [Metric(key, float(value), now, 0, model_id) for key, value in known.items()]


def params(values: Mapping[str, Any]) -> list[Param]:
    """MLflow takes few characters in a key, and treats it as a path."""
    return [Param(re.sub(r"[^\w\-. ]", "_", key)[:250], str(value)) for key, value in values.items()]


def tags(values: Mapping[str, Any]) -> list[RunTag]:
    return [RunTag(key, str(value).lower() if isinstance(value, bool) else str(value)) for key, value in values.items()]


def in_markdown(first: str, *rest: str) -> str:
    return "\n".join([f"**{markdown(first)}**", "", *(f"- {markdown(line)}" for line in rest)])


def described(present: Mapping[str, str], text: str) -> dict[str, str]:
    """The tags that put `text` in the place of autoq's last description, and keep whatever a user wrote."""
    whole = present.get(DESCRIPTION, "")
    last = present.get(_OURS) or (match[0] if (match := _UNMARKED.match(whole)) else "")
    before, _, after = whole.partition(last) if last and last in whole else (f"{whole}\n\n".lstrip(), "", "")
    text = text[: max(0, _LONGEST - len(before) - len(after))]
    return {DESCRIPTION: before + text + after, _OURS: text}
