"""SmolLM2 on autoq's saved models, llama.cpp and OpenVINO: speed in one run, and perplexity on the same tokens."""

import argparse
from pathlib import Path

from experiments.generation.entrants import LLAMA_CPP_KINDS, NNCF_KINDS, Entrant, Entrants
from experiments.generation.race import PHASES, race


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.generation", description=__doc__)
    kinds = [*LLAMA_CPP_KINDS, *NNCF_KINDS]
    parser.add_argument("saved", type=Path, nargs="*", help="models from runs of experiments/smollm2/config.yaml")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds wikitext2")
    parser.add_argument("--cache", type=Path, default=Path("out/benchmarks"), help="the peers' files are kept here")
    parser.add_argument("--llama-cpp", type=Path, help="the folder that llama-cpp-python is installed in, if not here")
    parser.add_argument("--peers", nargs="*", choices=kinds, default=kinds, help="llama.cpp's formats, and NNCF's")
    parser.add_argument("--prompts", type=int, nargs="+", default=[64, 512, 2048], help="their lengths")
    parser.add_argument("--new-tokens", type=int, default=64, help="timed in each round, after the first token")
    parser.add_argument("--rounds", type=int, default=5, help="0 only makes the files and measures perplexity")
    parser.add_argument("--int8-cache", action="store_true", help="each saved model also enters with that switch on")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--avx2", action="store_true", help="hold every tool to AVX2")
    arguments = parser.parse_args()
    for folder in arguments.saved:
        if not (folder / "model.safetensors").exists():
            parser.error(f"{folder} is not a saved model")
    return arguments


def _print_table(columns: dict[str, list[str]]) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for cells in zip(*columns.values(), strict=True):
        print(f"| {' | '.join(cells)} |")


def _print_native_shares(entrants: list[Entrant], prompts: list[list[int]], new_tokens: int) -> None:
    columns = {"Share of decoding outside native code": [entrant.title for entrant in entrants]}
    for prompt in prompts:
        shares = [entrant.call("share_outside", {}, prompt, new_tokens) for entrant in entrants]
        columns[f"After {len(prompt):,}"] = [f"{share:.1%}" for share in shares]
    _print_table(columns)


def main() -> None:
    arguments = _arguments()
    field = Entrants(arguments)
    text = field.windows.ravel().tolist()
    if not 1 < min(arguments.prompts) <= max(arguments.prompts) <= len(text):
        raise SystemExit(f"--prompts: each must be from 2 to the holdout's {len(text)} tokens")
    prompts = [text[:length] for length in arguments.prompts]
    ours = field.of_autoq()
    entrants = [*field.of_llama_cpp(), *field.of_openvino(), *ours]
    for worker in dict.fromkeys(entrant.tool.worker for entrant in entrants):
        print(worker.call("describe"))

    columns = {
        "": [entrant.title for entrant in entrants],
        "MB": [f"{entrant.weights.stat().st_size / 1e6:.1f}" for entrant in entrants],
        "Perplexity": [f"{field.perplexity(entrant) / field.float_perplexity - 1:+.1%}" for entrant in entrants],
    }
    if arguments.rounds:
        rates = race(entrants, prompts, arguments.new_tokens, arguments.rounds)
        for phase in PHASES:
            for prompt, by_entrant in zip(prompts, rates[phase], strict=True):
                title = f"Prefill of {len(prompt):,}" if phase == "prefill" else f"Decoding after {len(prompt):,}"
                columns[title] = [f"{rate:,.0f}" for rate in by_entrant]
    print(
        f"\nFloat perplexity {field.float_perplexity:.2f}. Rates are tokens a second, on {arguments.threads} threads."
    )
    _print_table(columns)
    if arguments.rounds and ours:
        _print_native_shares(ours, prompts, arguments.new_tokens)


if __name__ == "__main__":
    main()
