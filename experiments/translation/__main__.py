"""autoq against CTranslate2's int8, a sentence at a time: t5-small into German, and whisper-base on speech."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments.generation.workers import AVX2_ONLY, Worker, take_turns
from experiments.translation.tasks import TASKS, Task

# Only MKL has packed products. Left alone, CTranslate2 takes MKL on Intel's CPUs and oneDNN on others.
_BACK_ENDS = {
    "oneDNN": {"CT2_USE_MKL": "0"},
    "MKL": {"CT2_USE_MKL": "1", "CT2_PACKED_GEMM": "0"},
    "MKL-packed": {"CT2_USE_MKL": "1", "CT2_PACKED_GEMM": "1"},
}
_FAR_BEHIND = 3  # times the fastest back end's time. MKL can take far longer on a CPU that is not Intel's.
_SWITCHES = {"none": (), "attention": ("int8_attention",), "cache": ("int8_cache",)}
_SWITCHES["both"] = _SWITCHES["attention"] + _SWITCHES["cache"]


class Entrant(NamedTuple):
    title: str
    worker: Worker
    source: Any  # what its worker loads
    kept: Path | None = None  # for its answers. autoq's are generated on every run.


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.translation", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds xquad")
    parser.add_argument("--cache", type=Path, default=Path("out/benchmarks"), help="finished steps are kept here")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--t5", type=Path, nargs="+", help="saved models, in place of the uniform recipe")
    parser.add_argument("--whisper", type=Path, nargs="+", help="the same")
    parser.add_argument(
        "--switches",
        nargs="*",
        choices=_SWITCHES,
        default=["none", "both"],
        help="the uniform recipe enters once for each: without int8_attention and int8_cache, with one, or with both",
    )
    parser.add_argument("--back-ends", nargs="+", choices=_BACK_ENDS, default=list(_BACK_ENDS), help="CTranslate2's")
    parser.add_argument("--scored-rows", type=int, help="by default 200 for t5 and 64 for Whisper; 0 only times")
    parser.add_argument("--timed-rows", type=int, help="in each round; by default 24, 12 with beams and 3 for Whisper")
    parser.add_argument("--rounds", type=int, default=5, help="0 only scores")
    parser.add_argument("--float", action="store_true", help="score the float model too")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--avx2", action="store_true", help="hold both tools to AVX2")
    arguments = parser.parse_args()
    for folder in [*(arguments.t5 or []), *(arguments.whisper or [])]:
        if not (folder / "model.safetensors").exists():
            parser.error(f"{folder} is not a saved model")
    return arguments


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._folder = arguments.cache / "translation"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._inputs, self._autoq = self._worker("inputs"), self._worker("on_autoq")
        self._back_ends = {name: self._worker("on_ctranslate2", **_BACK_ENDS[name]) for name in arguments.back_ends}
        for worker in self._autoq, self._back_ends[arguments.back_ends[0]]:
            print(worker.call("describe"))

    def _worker(self, module: str, **environment: str) -> Worker:
        limits = AVX2_ONLY if self._arguments.avx2 else {}
        return Worker(f"experiments.translation.{module}", self._arguments.threads, limits | environment)

    def _kept(self, task: Task, name: str) -> Path:
        return self._folder / f"{task.model_name}-{task.beams}-{name}.json"

    def _peers(self, task: Task) -> list[Entrant]:
        if not (converted := self._folder / task.model_name).exists():
            self._inputs.call("convert", task, converted)
        ending = "-avx2" if self._arguments.avx2 else ""
        return [
            Entrant(f"CTranslate2 int8, {name}", worker, converted, self._kept(task, name + ending))
            for name, worker in self._back_ends.items()
        ]

    def _heat(self, task: Task, peers: list[Entrant], example: np.ndarray) -> list[Entrant]:
        """The back ends that are close to the fastest. The others sit out this task and the later ones."""
        if len(peers) == 1:
            return peers
        turns = {peer: partial(self._call, "generate", task, peer, [example]) for peer in peers}
        times = {peer: min(seconds for _, seconds in rounds) for peer, rounds in take_turns(turns, 2).items()}
        print("\nHeat, ms:", "; ".join(f"{peer.title}: {1e3 * seconds:,.0f}" for peer, seconds in times.items()))
        close = [peer for peer in peers if times[peer] < _FAR_BEHIND * min(times.values())]
        workers = [peer.worker for peer in close]
        self._back_ends = {name: worker for name, worker in self._back_ends.items() if worker in workers}
        return close

    def _ours(self, task: Task) -> list[Entrant]:
        if saved := self._arguments.whisper if task.is_speech else self._arguments.t5:
            return [Entrant(f"autoq, {folder}", self._autoq, folder) for folder in saved]
        return [
            Entrant(", ".join(["autoq, uniform", *_SWITCHES[name]]), self._autoq, _SWITCHES[name])
            for name in self._arguments.switches
        ]

    def _call(self, function: str, task: Task, entrant: Entrant, examples: list[np.ndarray]) -> Any:
        return entrant.worker.call(function, task, entrant.source, self._arguments.threads, examples)

    def _score(self, task: Task, entrant: Entrant, examples: list[np.ndarray]) -> str:
        answers = json.loads(entrant.kept.read_bytes()) if entrant.kept and entrant.kept.exists() else []
        if len(answers) < len(examples):
            answers += self._call("generate", task, entrant, examples[len(answers) :])[0]
            if entrant.kept:
                entrant.kept.write_text(json.dumps(answers))
        return self._inputs.call("score", task, self._arguments.data, answers[: len(examples)])

    def _race(self, task: Task, entrants: list[Entrant], examples: list[np.ndarray]) -> dict[Entrant, list[float]]:
        """Each one's median milliseconds for a sentence, and its tokens in one."""
        turns = {entrant: partial(self._call, "generate", task, entrant, examples) for entrant in entrants}
        take_turns(turns, 1)  # autoq compiles on its first calls
        figures = {}
        for entrant, rounds in take_turns(turns, self._arguments.rounds).items():
            answers, seconds = zip(*rounds, strict=True)
            figures[entrant] = [1e3 * np.median(seconds) / len(examples), np.mean([len(ids) for ids in answers[0]])]
        return figures

    def run(self, task: Task) -> None:
        arguments = self._arguments
        scored = task.scored_rows if arguments.scored_rows is None else arguments.scored_rows
        timed = arguments.timed_rows or task.timed_rows
        examples = self._inputs.call("examples", task, arguments.data, max(scored, timed), self._folder)
        peers, ours = self._heat(task, self._peers(task), examples[0]), self._ours(task)
        floats = [Entrant("Float", self._autoq, None, self._kept(task, "float"))] if arguments.float else []
        rows: dict[Entrant, dict[str, str]] = {entrant: {"": entrant.title} for entrant in [*floats, *peers, *ours]}
        if scored:
            metric = f"{'WER' if task.is_speech else 'chrF'} on {scored}"
            for entrant, cells in rows.items():
                cells[metric] = self._score(task, entrant, examples[:scored])
        if arguments.rounds:
            figures = self._race(task, [*peers, *ours], examples[:timed])
            best = min(figures[peer][0] for peer in peers)
            for entrant, (milliseconds, tokens) in figures.items():
                rows[entrant]["Tokens a sentence"] = f"{tokens:.1f}"
                rows[entrant]["ms a sentence"] = f"{milliseconds:.1f}"
                rows[entrant]["Over CTranslate2's fastest"] = f"{best / milliseconds:.2f}×"
            for entrant in ours:
                share = self._call("share_outside", task, entrant, examples[:timed])
                rows[entrant]["Outside native code"] = f"{share:.1%}"
        _print_table(f"{task.title}, on {arguments.threads} threads", list(rows.values()))


def _print_table(title: str, rows: list[dict[str, str]]) -> None:
    columns = list(max(rows, key=len))
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for cells in rows:
        print(f"| {' | '.join(cells.get(column, '') for column in columns)} |", flush=True)


def main() -> None:
    arguments = _arguments()
    benchmark = Benchmark(arguments)
    for name in arguments.tasks:
        benchmark.run(TASKS[name])


if __name__ == "__main__":
    main()
