"""Makes the float architecture that a config named, so that a saved model needs no second argument."""

import hashlib
import importlib
import importlib.util
import inspect
import json
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from autoq.errors import InputError, nearest, one_line, require
from autoq.models.arguments import is_credential
from autoq.models.files import files_of, write_files
from autoq.models.sentence_transformers import sentence_models, sentence_sources
from autoq.models.transformers import timm_models
from autoq.models.values import decoded

_REMOTE = "transformers_modules."  # where the code that comes with a checkpoint is imported


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    name = f"autoq_user_{hashlib.sha256(str(path.resolve()).encode() + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(path.parent))  # so that it can import the files beside it, as a script would
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.path.remove(str(path.parent))
    return sys.modules[name]


def function_named(name: str) -> Callable[..., Any]:
    """`file.py:function` or `package.module:function`."""
    place, _, attribute = name.rpartition(":")
    if not place:
        raise InputError(f'"{name}" names no function; write "file.py:function" or "package.module:function"')
    try:
        module = _run_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except ImportError as error:
        raise InputError(f'"{name}" cannot be imported: {error}') from error
    if not callable(getattr(module, attribute, None)):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f'{place} has no function "{attribute}"{nearest(attribute, public)}')
    return getattr(module, attribute)


def _is_private(key: str, value: Any) -> bool:
    """A config keeps where it was read from, and any keyword that it was given and does not know."""
    return key == "_name_or_path" or (isinstance(value, str) and not value.isdecimal() and is_credential(key))


def source_of(model: nn.Module) -> dict[str, Any] | None:
    """How to make it again, if it is one of transformers' own classes or a checkpoint's."""
    own: Any = model
    name, transformers = type(model).__name__, sys.modules.get("transformers")
    home = type(model).__module__
    remote = home.startswith(_REMOTE) and isinstance(model, getattr(transformers, "PreTrainedModel", ()))
    if not (remote or (home.startswith("transformers.") and getattr(transformers, name, None) is type(model))):
        return None
    settings = json.loads(own.config.to_json_string(use_diff=False))
    found = {"transformers": name, "config": _without(settings, _is_private)}
    if remote:
        found["code"] = home.rpartition(".")[2]
    if own.config._attn_implementation == "eager":
        found["eager_attention"] = True
    if getattr(model, "generation_config", None) is not None:
        found["generation_config"] = json.loads(json.dumps(own.generation_config.to_diff_dict()))
    return found


def described(model: nn.Module, processor: Any) -> tuple[dict[str, Any] | None, dict[str, bytes]]:
    """A float model's source, and the files that go with it."""
    has_files = processor is not None and not timm_models.is_config(getattr(model, "config", None))
    files = files_of(processor.save_pretrained) if has_files else {}  # timm's settings for images are in its config
    for home in {type(part).__module__ for part in model.modules() if type(part).__module__.startswith(_REMOTE)}:
        file = str(sys.modules[home].__file__)
        needed = importlib.import_module("transformers.dynamic_module_utils").get_relative_import_files(file)
        files |= {path.name: path.read_bytes() for path in map(Path, [file, *needed])}
    if sentence_models.is_one(model):
        source, own = sentence_sources.described(model)
        return source or None, files | own
    return source_of(model), files


def adopt(model: Any, source: Mapping[str, Any] | None) -> None:
    """Gives a transformers model the source's settings for generation, which are in none of its tensors."""
    if not (source and "transformers" in source and hasattr(model, "config")):
        return
    if "use_cache" in source["config"]:
        for part in model.modules():
            if hasattr(getattr(part, "config", None), "use_cache"):
                part.config.use_cache = source["config"]["use_cache"] and not _is_encoder(part, model)
    if "generation_config" in source and getattr(model, "generation_config", None) is not None:
        model.generation_config = type(model.generation_config)(**source["generation_config"])


def _is_encoder(part: nn.Module, model: Any) -> bool:
    """T5's encoder has a config of its own, with no cache."""
    return part.config is not model.config and not getattr(part.config, "is_decoder", True)


def written_by(source: Mapping[str, Any] | None) -> str | None:
    """A hint for an error, if another version of transformers wrote the folder."""
    saved = source and "transformers" in source and source["config"].get("transformers_version")
    here = getattr(sys.modules.get("transformers"), "__version__", saved)
    return f"It was saved with transformers {saved}, and this is {here}" if saved and saved != here else None


def _remote_class(source: Mapping[str, Any], files: Mapping[str, bytes], trust_code: bool) -> Any:
    if not trust_code:
        raise InputError(f"loading this model runs {source['code']}.py; if you trust that code, pass trust_code=True")
    with tempfile.TemporaryDirectory() as scratch:
        # transformers keeps a copy of the code under its folder's name.
        place = Path(scratch, "autoq_saved")
        write_files(place, {name: content for name, content in files.items() if name.endswith(".py")})
        load = importlib.import_module("transformers.dynamic_module_utils").get_class_from_dynamic_module
        try:
            return load(f"{source['code']}.{source['transformers']}", str(place), local_files_only=True)
        except (OSError, ImportError) as error:
            raise InputError(f"the folder's {source['code']}.py cannot be run ({one_line(error)})") from error


def _from_factory(source: Mapping[str, Any], trust_code: bool) -> nn.Module:
    name, withheld = source["factory"], source.get("withheld", {"credentials": [], "unknown": []})
    advice = "pass the float architecture: autoq.load(path, model)"
    if withheld["unknown"]:
        raise InputError(f'"{name}" takes {withheld["unknown"][0]}, which may be a secret and was not stored; {advice}')
    if not trust_code:
        raise InputError(f'loading this model runs "{name}"; if you trust that code, pass trust_code=True, or {advice}')
    factory, args = function_named(name), decoded(source["args"], {})
    if not withheld["credentials"]:
        return factory(**args)
    parameters = inspect.signature(factory).parameters.values()
    required = {parameter.name for parameter in parameters if parameter.default is parameter.empty}
    try:
        return factory(**args, **dict.fromkeys(required & set(withheld["credentials"])))
    except Exception as error:
        lacking = ", ".join(withheld["credentials"])
        raise InputError(
            f'"{name}" fails without {lacking}, which is not stored ({one_line(error)}); {advice}'
        ) from error


def config_settings(source: Mapping[str, Any]) -> dict[str, Any]:
    """For a transformers config's `from_dict`, without the keys through which it can have code fetched."""

    def names_code(key: str, value: Any) -> bool:
        return any(word in key for word in ("auto_map", "attn_implementation", "experts_implementation"))

    def number_or_mapping(found: dict[str, Any]) -> Any:
        """transformers writes infinity and NaN as {"__float__": "Infinity"}, and reads that only from a file."""
        return float(found["__float__"]) if found.keys() == {"__float__"} else found

    return json.loads(json.dumps(_without(source["config"], names_code)), object_hook=number_or_mapping)


def architecture_from(source: Mapping[str, Any] | None, files: Mapping[str, bytes], trust_code: bool) -> nn.Module:
    if source is None:
        raise InputError(
            "this model is not from transformers or a config; pass its float architecture: autoq.load(path, model)"
        )
    if "factory" in source:
        return _from_factory(source, trust_code)
    if "transformers" not in source:
        return sentence_sources.rebuilt(source, files, trust_code)
    transformers = require("transformers", "transformers")
    if timm_models.is_checkpoint(source["config"]):
        require("timm", "timm")
    cls = (
        _remote_class(source, files, trust_code)
        if "code" in source
        else getattr(transformers, source["transformers"], None)
    )
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise InputError(f'the installed transformers has no model class "{source["transformers"]}"')
    attention = {"attn_implementation": "eager"} if source.get("eager_attention") else {}
    try:
        with importlib.import_module("transformers.initialization").no_init_weights():
            return cls(cls.config_class.from_dict(config_settings(source), **attention))  # type: ignore[attr-defined]
    except Exception as error:
        raise InputError(f"transformers cannot build the saved {cls.__name__} ({one_line(error)})") from error


def _without(settings: Any, is_dropped: Callable[[str, Any], bool]) -> Any:
    """At any depth."""
    if not isinstance(settings, dict):
        return settings
    return {key: _without(item, is_dropped) for key, item in settings.items() if not is_dropped(str(key), item)}
