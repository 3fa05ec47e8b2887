"""Each tool's worker and files. A file is made once, and kept."""

import hashlib
import json
import os
import shutil
from argparse import Namespace
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from experiments.generation.sessions import Variant
from experiments.generation.workers import AVX2_ONLY, Worker

Settings = dict[str, Any]

LLAMA_CPP_KINDS = ("Q8_0", "Q4_0", "IQ4_NL", "Q4_K_M")
NNCF_KINDS = ("int8", "int4")
_CONFIG = Path(__file__).parents[1] / "smollm2/config.yaml"


@dataclass
class Tool:
    """Settings for weights are tried on each file. Those for attention are tried on each length of prompt."""

    worker: Worker
    for_weights: list[Settings] = field(default_factory=lambda: [{}])
    for_attention: list[Settings] = field(default_factory=lambda: [{}])
    most_exact: Settings = field(default_factory=dict)  # perplexity is measured with these


@dataclass(eq=False)
class Entrant:
    title: str
    tool: Tool
    plain: Variant
    weights: Path  # the file whose size counts

    def call(self, function: str, settings: Settings, *arguments: Any) -> Any:
        variant = self.plain._replace(settings=tuple(sorted(settings.items())))
        return self.tool.worker.call(function, variant, *arguments)


class Entrants:
    def __init__(self, arguments: Namespace) -> None:
        self._arguments = arguments
        self._environment = AVX2_ONLY if arguments.avx2 else {}
        config = yaml.safe_load(_CONFIG.read_bytes())
        digest = hashlib.sha256(json.dumps([config["model"], config["data"]]).encode()).hexdigest()
        self._folder = arguments.cache / f"generation-{digest[:8]}"  # other windows make other files
        self._folder.mkdir(parents=True, exist_ok=True)

    def _worker(self, module: str, **environment: str) -> Worker:
        return Worker(f"experiments.generation.{module}", self._arguments.threads, self._environment | environment)

    @cached_property
    def _preparer(self) -> Worker:
        return self._worker("prepare")

    def _prepared(self, name: str, function: str, *arguments: Any) -> Path:
        if not (file := self._folder / name).exists():
            self._preparer.call(function, self._arguments.data, *arguments, file)
        return file

    def _entrant(self, title: str, tool: Tool, file: Path, weights: Path) -> Entrant:
        context = max(*self._arguments.prompts, self.windows.shape[1]) + self._arguments.new_tokens + 8
        return Entrant(title, tool, Variant(file, self._arguments.threads, context), weights)

    @cached_property
    def windows(self) -> np.ndarray:
        return np.load(self._prepared("holdout.npz", "write_holdout"))["windows"]

    @cached_property
    def float_perplexity(self) -> float:
        return float(np.load(self._prepared("holdout.npz", "write_holdout"))["perplexity"])

    def perplexity(self, entrant: Entrant) -> float:
        """A peer's is kept beside its file. autoq's is measured on every run."""
        kept = entrant.plain.file.with_suffix(".perplexity") if entrant.plain.file.parent == self._folder else None
        if kept and kept.exists():
            return float(kept.read_text())
        perplexity = entrant.call("sessions.perplexity", entrant.tool.most_exact, self.windows)
        if kept:
            kept.write_text(str(perplexity))
        return perplexity

    def of_llama_cpp(self) -> list[Entrant]:
        if not (kinds := [kind for kind in self._arguments.peers if kind in LLAMA_CPP_KINDS]):
            return []
        paths = [self._arguments.llama_cpp, os.environ.get("PYTHONPATH")]
        worker = self._worker("on_llama_cpp", PYTHONPATH=os.pathsep.join(str(path) for path in paths if path))
        if self._arguments.avx2:
            used = worker.call("instructions")
            if "AVX2" not in used or any(name.startswith(("AVX512", "AVX_VNNI", "AMX")) for name in used):
                raise SystemExit(f"--avx2 needs a --llama-cpp that is built for AVX2 alone; this one has {used}")
        tool = Tool(
            worker,
            for_weights=[{"repack": True}, {"repack": False}],
            for_attention=[
                {"flash_attention": False, "cache": "f16"},
                {"flash_attention": True, "cache": "f16"},
                {"flash_attention": True, "cache": "q8_0"},
            ],
        )
        entrants = []
        for kind in kinds:
            if not (file := self._folder / f"{kind}.gguf").exists():
                source = self._prepared("float.gguf", "write_gguf")
                importance = self._prepared("importance.npz", "write_importance")
                worker.call("quantize", source, kind, importance, file, self._arguments.threads)
            entrants.append(self._entrant(f"llama.cpp {kind}", tool, file, file))
        return entrants

    def of_openvino(self) -> list[Entrant]:
        if not (kinds := [kind for kind in self._arguments.peers if kind in NNCF_KINDS]):
            return []
        tool = Tool(
            self._worker("on_openvino"),
            # Its default is bf16 where the CPU has it. In f32, it quantizes the inputs of products instead.
            for_weights=[{}, {"INFERENCE_PRECISION_HINT": "f32"}],
            for_attention=[{"KV_CACHE_PRECISION": "u8"}, {"KV_CACHE_PRECISION": "f16"}],
            most_exact={"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16"},
        )
        files = {kind: self._prepared(f"nncf-{kind}.xml", "write_openvino", kind) for kind in kinds}
        return [self._entrant(f"OpenVINO {kind}", tool, file, file.with_suffix(".bin")) for kind, file in files.items()]

    def of_autoq(self) -> list[Entrant]:
        if not self._arguments.saved:
            return []
        tool = Tool(self._worker("on_autoq"))
        folders = {f"autoq, {folder}": folder for folder in self._arguments.saved}
        if self._arguments.int8_cache:
            copies = self._arguments.cache / "generation" / "int8_cache"
            for number, (title, folder) in enumerate([*folders.items()]):
                folders[f"{title}, int8_cache"] = _with_int8_cache(folder, copies / str(number))
        return [self._entrant(title, tool, folder, folder / "model.safetensors") for title, folder in folders.items()]


def _with_int8_cache(saved: Path, copy: Path) -> Path:
    """The switch changes no weight, so the plan in the manifest is all that differs."""
    shutil.copytree(saved, copy, dirs_exist_ok=True)
    manifest = json.loads((saved / "manifest.json").read_bytes())
    manifest["plan"]["options"]["int8_cache"] = True
    (copy / "manifest.json").write_text(json.dumps(manifest | {"evidence": None}))
    return copy
