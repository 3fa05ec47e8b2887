"""Reads a config file: its limits, `--set`, relative paths, and errors that name the key."""

import os
import re
import typing
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from autoq import yaml_text
from autoq.config import Config, Section
from autoq.errors import InputError, nearest
from autoq.passwords import masked

MOST_BYTES = 256 * 1024
MOST_DEPTH = 20
MOST_VALUES = 50_000  # with aliases expanded


def _check_size(text: bytes | str, where: str) -> None:
    """Walks the parser's events, so that nothing huge or deep is ever built."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int, dict[Any, None] | None]] = []
    count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.NodeEvent) and opened and (items := opened[-1][2]) is not None:
            name = getattr(event, "value", None) if len(items) % 2 == 0 else None
            if name != "<<" and name in items:
                raise InputError(f'{where}, line {event.start_mark.line + 1}: the key "{name}" appears twice')  # type: ignore[union-attr]
            items[len(items) if name in (None, "<<") else name] = None
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count, {} if isinstance(event, yaml.MappingStartEvent) else None))
            sizes[event.anchor] = MOST_VALUES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, _ = opened.pop()
            sizes[anchor] = count - before
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MOST_DEPTH:
            raise InputError(f"{where} is nested more than {MOST_DEPTH} levels deep, which is the limit")
        if count > MOST_VALUES:
            raise InputError(f"{where} expands to more than {MOST_VALUES} values, which is the limit")


def _turn_tracking_off(node: Any) -> None:
    """`tracking: null` says so. A `tracking:` whose keys are all commented out does not."""
    for place, (key, item) in enumerate(node.value if isinstance(node, yaml.MappingNode) else ()):
        if key.value == "tracking" and item.value and yaml_text.value_of(item, None) in (None, False):
            node.value[place] = key, yaml_text.composed("uri: null")


def _parse(text: bytes | str, where: str, annotation: Any = Config) -> Any:
    try:
        _check_size(text, where)
        node = yaml_text.composed(text)
        if annotation is Config:
            _turn_tracking_off(node)
        return yaml_text.value_of(node, annotation)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a password
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where}: not valid YAML in UTF-8: {str(error).splitlines()[0]}") from None


def _override(settings: dict[str, Any], assignment: str) -> str:
    key, equals, text = assignment.partition("=")
    path = re.sub(r"\[(\d+)\]", r".\1", key.strip()).split(".")
    if not equals or len(path) > MOST_DEPTH:
        raise InputError(f"--set {masked(assignment)}: write it as key.path=value")
    place: Any = settings
    for depth, part in enumerate(path, 1):
        step: Any = part
        if isinstance(place, list):
            if not part.isdecimal() or int(part) > len(place):
                raise InputError(f"--set {key}: {part} is not a place in a list of {len(place)}")
            step = int(part)
            place += [None] * (step == len(place))
        if depth == len(path):
            place[step] = _parse(text, f"--set {key}", reduce(yaml_text.inner, path, Config))
            if path == ["tracking"] and place[step] in (None, False):
                place[step] = {"uri": None}
            break
        inner = place[step] if isinstance(place, list) else place.get(step)
        place[step] = inner.copy() if isinstance(inner, dict | list) else [] if path[depth].isdecimal() else {}
        place = place[step]
    # The two kinds of budget exclude each other, so setting one replaces the other.
    other = {"budget.absolute": "relative", "budget.relative": "absolute"}.get(key)
    if other and place[path[1]] is not None:
        place.pop(other, None)
    return ".".join(path)


def _sections(annotation: Any) -> list[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for inner in typing.get_args(annotation) for section in _sections(inner)]


def _explain(error: ValidationError) -> str:
    """One line for each setting. An unknown key comes first, since it is often why another is missing."""
    found: dict[str, list[str]] = {}
    for problem in sorted(error.errors(), key=lambda p: p["type"] != "extra_forbidden"):
        section: type[Section] | None = Config
        place, keys, unknown = "", list(Config.model_fields), problem["type"] == "extra_forbidden"
        for part in problem["loc"][: -1 if unknown else None]:
            if isinstance(part, int):
                place += f"[{part}]"
            elif section and part in section.model_fields:
                place += f".{part}"
                section = next(iter(_sections(section.model_fields[part].annotation)), None)
                keys = list(section.model_fields) if section else keys
        message = problem["msg"].removeprefix("Value error, ").replace("Input should be", "should be")
        if unknown:
            place, message = f"{place}.{problem['loc'][-1]}", f"unknown key{nearest(str(problem['loc'][-1]), keys)}"
        elif any(other.startswith(f"{place}.") for other in found):
            continue
        elif not isinstance(problem["input"], dict | list):
            message = f"found {problem['input']!r}, but it {message}"
        found.setdefault(place, []).append(message)
    return masked(
        "\n".join(f"{place.lstrip('.') or 'config'}: {messages[0]}" for place, messages in list(found.items())[:10])
    )


def _anchor_paths(config: Config, folder: Path, overridden: Sequence[str]) -> None:
    """A path in the file is relative to the file; one from `--set`, to the working directory."""

    def anchored(key: str, path: str) -> str:
        typed = any(f"{key}.".startswith(f"{given}.") for given in overridden)
        return os.path.abspath((Path() if typed else folder) / os.path.expanduser(path))

    config.output, config.data.root = anchored("output", config.output), anchored("data.root", config.data.root)
    if config.search.start_from:
        config.search.start_from = anchored("search.start_from", config.search.start_from)
    config.tracking._folder = os.path.abspath(folder)
    metrics = {"metric": config.metric} | {f"checks.{i}.metric": check.metric for i, check in enumerate(config.checks)}
    for place, own in ({"model": config.model, "data": config.data} | metrics).items():
        for key in "factory", "per_example", "evaluate", "compute", "predict":
            file, _, name = (getattr(own, key, None) or "").rpartition(":")
            if file.endswith(".py"):
                setattr(own, key, f"{anchored(f'{place}.{key}', file)}:{name}")
    if (model := config.model.huggingface) and os.path.isdir(local := anchored("model.huggingface", model)):
        config.model.huggingface = local
    for section, key in ("search", "storage"), ("tracking", "uri"):
        uri = getattr(getattr(config, section), key) or ""
        scheme = "sqlite:///" if uri.startswith("sqlite:///") else ""
        if scheme or (uri and "://" not in uri and section == "search"):
            setattr(getattr(config, section), key, scheme + anchored(f"{section}.{key}", uri.removeprefix(scheme)))


def read_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(text) > MOST_BYTES:
        raise InputError(f"{path} is larger than {MOST_BYTES // 1024} KiB, which is the limit for a config")
    settings = _parse(text, str(path))
    if not isinstance(settings, dict):
        raise InputError(f"{path}: expected a mapping with the keys model and data; autoq init writes one")
    overridden = [_override(settings, assignment) for assignment in overrides]
    try:
        # A section whose keys are all commented out is null.
        config = Config.model_validate({key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        raise InputError(_explain(error)) from None
    _anchor_paths(config, path.parent, overridden)
    return config
