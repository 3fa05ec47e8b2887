"""The user's rules, which select layers and narrow their choices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from autoq.errors import InputError, nearest
from autoq.quant.builder import Builder
from autoq.quant.choice import FIELDS, Choice

MAY_BE_NONE = ("smooth", "group_size")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True)
class Rule:
    place: str
    globs: list[str]
    types: list[str]
    values: dict[str, list[Any]]

    @classmethod
    def parse(cls, index: int, given: Mapping[str, Any]) -> "Rule":
        place, keys = f"space[{index}]", ("layers", "type", *FIELDS)
        if not isinstance(given, Mapping):
            raise InputError(f"{place}: expected a mapping such as {{layers: classifier, mode: skip}}, found {given!r}")
        values = {}
        for key, value in given.items():
            if key not in keys:
                raise InputError(f"{place}.{key}: unknown key{nearest(str(key), keys)}")
            if not _listed(value):
                raise InputError(f"{place}.{key}: the list is empty")
            if key in FIELDS:
                values[key] = [None if key in MAY_BE_NONE and str(v).lower() == "none" else v for v in _listed(value)]
                try:
                    for item in values[key]:
                        Choice(**{"weight_bits": 4, key: item})  # type: ignore[arg-type]
                except InputError as error:
                    raise InputError(f"{place}.{error}") from None
                if key not in MAY_BE_NONE and None in values[key]:
                    raise InputError(f"{place}.{key}: give a value, or leave the key out")
        types = [getattr(item, "__name__", str(item)) for item in _listed(given.get("type", []))]
        return cls(place, [str(glob) for glob in _listed(given.get("layers", "*"))], types, values)

    def select(self, builder: Builder) -> set[str]:
        """A rule for a module, such as a block or an attention module, is a rule for every layer inside it."""
        names = {layer.module: name for name, layer in builder.layers.items()}
        modules = dict(builder.prepared.named_modules(remove_duplicate=False))
        classes = {
            path: {cls.__name__ for cls in type(module).__mro__} - {"Module", "object"}
            for path, module in modules.items()
        }

        def layers_in(paths: list[str]) -> set[str]:
            return {names[part] for path in paths for part in modules[path].modules() if part in names}

        chosen: set[str] = set()
        for glob in self.globs:
            found = layers_in([path for path in modules if path == glob or fnmatchcase(path, glob)])
            if not found:
                raise InputError(f'{self.place}.layers: "{glob}" matches no layer{nearest(glob, builder.layers)}')
            chosen |= found
        if self.types:
            chosen &= layers_in([path for path in modules if classes[path] & set(self.types)])
            if not chosen:
                present = {layer.type for layer in builder.layers.values()}
                raise InputError(
                    f'{self.place}.type: "{self.types[0]}" matches no layer{nearest(self.types[0], present)}'
                )
        return chosen


def parse_rules(rules: Sequence[Mapping[str, Any]] | None) -> list[Rule]:
    if isinstance(rules, Mapping | str):
        raise InputError("space: expected a list of rules")
    return [Rule.parse(index, rule) for index, rule in enumerate(rules or ())]
