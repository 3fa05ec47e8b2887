"""YAML whose plain scalars mean what their writer meant: 1e-5 is a number, 12:30 is not, and a name stays as typed."""

import re
import types
import typing
from collections.abc import Iterator
from typing import Any

import yaml
from pydantic import BaseModel

_TAG = "tag:yaml.org,2002:"
_NUMBERS = {  # YAML 1.2's, with 1.1's underscores
    "int": r"[-+]?(\d[\d_]*|0x[\da-fA-F_]+|0o[0-7_]+|0b[01_]+)$",
    "float": r"([-+]?((\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN))$",
}


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    """It quotes whatever either version would read as a number."""


def _integer(loader: _Loader, node: Any) -> int:
    text = node.value.replace("_", "")
    return int(text, 10 if text.lstrip("+-").isdecimal() else 0)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in own if tag.removeprefix(_TAG) in ("null", "bool", "merge")]
    for first, own in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_constructor(f"{_TAG}int", _integer)
for _kind, _pattern in _NUMBERS.items():
    for _side in _Loader, _Dumper:
        _side.add_implicit_resolver(_TAG + _kind, re.compile(_pattern), list("-+.0123456789"))


def _kinds(annotation: Any) -> Iterator[Any]:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType, typing.Annotated):
        for inner in typing.get_args(annotation):
            yield from _kinds(inner)
    else:
        yield annotation


def inner(annotation: Any, key: Any) -> Any:
    """The type at that key or place within a value of this type, if it is known."""
    for kind in _kinds(annotation):
        if typing.get_origin(kind) is list and str(key).isdecimal():
            return typing.get_args(kind)[0]
        if isinstance(kind, type) and issubclass(kind, BaseModel) and key in kind.model_fields:
            return kind.model_fields[key].annotation
    return None


def _keep_text(node: Any, annotation: Any) -> Any:
    """Nodes are copied, since an alias may put one in places of two types."""
    if annotation is None:
        return node
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_keep_text(item, inner(annotation, 0)) for item in node.value])
    if isinstance(node, yaml.MappingNode):
        _Loader("").flatten_mapping(node)
        own = [(key, _keep_text(item, inner(annotation, str(key.value)))) for key, item in node.value]
        return yaml.MappingNode(node.tag, own, node.start_mark)
    is_text = str in _kinds(annotation) and node.tag.removeprefix(_TAG) in ("int", "float", "bool")
    return yaml.ScalarNode(f"{_TAG}str", node.value) if is_text else node


def composed(text: bytes | str) -> Any:
    return yaml.compose(text, _Loader)


def value_of(node: Any, annotation: Any) -> Any:
    return None if node is None else _Loader("").construct_document(_keep_text(node, annotation))


def dumped(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
