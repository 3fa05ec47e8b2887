"""Keeps a model of sentence-transformers as the files that it saves, less its float weights, and makes it again."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from autoq.errors import InputError, one_line, require
from autoq.models.files import files_of, is_inside, write_files
from autoq.models.sentence_transformers import sentence_models
from autoq.models.transformers import companions

KEY = "sentence_transformers"
_CLASSES = ("SentenceTransformer", "CrossEncoder")


def _is_restored(activation: Any) -> bool:
    """The library saves only an activation's class, and loads only torch's. Any other would come back as a sigmoid."""
    kind = type(activation)
    try:
        return (
            isinstance(activation, nn.Module)
            and kind.__module__.startswith("torch.")
            and repr(kind()) == repr(activation)
        )
    except TypeError:  # it takes arguments
        return False


def described(model: Any, with_head: bool = False) -> tuple[dict[str, Any], dict[str, bytes]]:
    """A source and its files. `with_head` keeps the weights of the modules that follow the transformer."""
    if type(model).__name__ not in _CLASSES or not type(model).__module__.startswith(KEY):
        return {}, {}
    if sentence_models.scores_pairs(model) and not _is_restored(model.activation_fn):
        return {}, {}
    root, headers = [], {}

    def save(path: str) -> None:
        root.append(Path(path))
        model.save(path, create_model_card=False)

    def read(path: Path) -> bytes:
        if path.suffix != ".safetensors" or (with_head and path.parent != root[0]):
            return path.read_bytes()
        with path.open("rb") as file:
            headers[path.relative_to(root[0]).as_posix()] = file.read(int.from_bytes(file.read(8), "little")).decode()
        return b""

    require("transformers", "transformers").logging.disable_progress_bar()
    files = {name: content for name, content in files_of(save, read).items() if name not in headers}
    return {KEY: {"class": type(model).__name__, "weights": headers}}, files


def _write_blank(path: Path, header: str) -> None:
    """A safetensors file of zeros, which take no room on the disk."""
    ends = [own["data_offsets"][1] for name, own in json.loads(header).items() if name != "__metadata__"]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(header.encode()).to_bytes(8, "little") + header.encode())
        file.truncate(file.tell() + max(ends, default=0))


def rebuilt(source: Mapping[str, Any], files: Mapping[str, bytes], trust_code: bool) -> Any:
    own, library = source[KEY], require(KEY, "sentence-transformers")
    if own["class"] not in _CLASSES or not all(map(is_inside, own["weights"])):
        raise InputError("the manifest is damaged: it describes no model of sentence-transformers")
    if "modules.json" not in files:
        raise InputError("the folder's modules.json is missing")
    foreign = [part["type"] for part in json.loads(files["modules.json"]) if not part["type"].startswith(f"{KEY}.")]
    if foreign and not trust_code:
        raise InputError(f'loading this model runs "{foreign[0]}"; if you trust that code, pass trust_code=True')
    require("transformers", "transformers").logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as place:
        config = {"config.json": companions.unguarded(files["config.json"])} if "config.json" in files else {}
        write_files(Path(place), {**files, **config})
        for name, header in own["weights"].items():
            _write_blank(Path(place, name), header)
        try:
            options = {"device": "cpu", "local_files_only": True, "trust_remote_code": trust_code}
            return getattr(library, own["class"])(place, **options)
        except Exception as error:
            raise InputError(f"sentence-transformers cannot build the saved model ({one_line(error)})") from error


class EmbeddingHead:
    """A hook that adds `sentence_embedding` to a transformer's output, by the modules that follow it."""

    def __init__(self, model: nn.Sequential, prompt_length: int | None) -> None:
        self.modules, self.prompt_length = [part.requires_grad_(False) for part in list(model)[1:]], prompt_length
        self.width = getattr(model, "truncate_dim", None)

    def __call__(self, module: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
        if not isinstance(output, Mapping):
            return output
        mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
        ids = kwargs.get("input_ids", args[0] if args else None)
        given = {"input_ids": ids, "attention_mask": mask, "prompt_length": self.prompt_length}
        features = {"token_embeddings": output["last_hidden_state"]} | {k: v for k, v in given.items() if v is not None}
        for part in self.modules:
            features = part(features)
        output["sentence_embedding"] = features["sentence_embedding"][..., : self.width]  # type: ignore[index]
        return output


def add_head(model: nn.Module, source: Mapping[str, Any], files: Mapping[str, bytes], trust_code: bool) -> None:
    """For a transformers model that was tuned with the pooling of sentence-transformers."""
    if any(isinstance(hook, EmbeddingHead) for hook in model._forward_hooks.values()):
        return
    if not find_spec(KEY):
        warnings.warn("the output has no sentence_embedding: sentence-transformers is not installed", stacklevel=4)
        return
    head = EmbeddingHead(rebuilt(source, files, trust_code), source.get("prompt_length"))
    model.register_forward_hook(head, with_kwargs=True)
