"""The card in an exported engine's folder: its verdict, its inputs, and an example in each language."""

import json
import keyword
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from autoq.models.sentence_transformers import sentence_models
from autoq.problem import Problem
from autoq.report.description import in_markdown
from autoq.report.export_verdict import Verdict
from autoq.report.text import markdown
from autoq.runtimes.engine.folder import CARD_TITLE
from autoq.runtimes.engine.generation import Generating
from autoq.runtimes.engine.model import EngineModel
from autoq.runtimes.engine.writer import ProgramBounds, WrittenEngine
from autoq.search.setup import Setup

_FROM_TOKENIZER = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_EXAMPLE_TOKENS, _EXAMPLE_NEW_TOKENS = 4, 32
_C_TYPES = {"float32": "float", "bool": "uint8_t"}  # the others are named as in stdint.h


def _verdict(facts: Mapping[str, Any] | None, verdict: Verdict, file_bytes: int) -> str:
    own = (
        f"{markdown(verdict.basis)} Its file takes {file_bytes / 1e6:.3g} MB. "
        "`autoq verify` scores and times it, on any machine."
    )
    if facts is None or verdict.word is None:
        return own
    own = f"This export's verdict is `{verdict.word}`. {own}"
    if verdict.word != facts["verdict"]:
        return own
    where = f"The run said this of its own model, in Python on {markdown(facts['machine']['cpu'])}:"
    return f"{own}\n\n{where}\n\n{in_markdown(*facts['summary'][:2])}"


def _table(role: str, tensors: Sequence[Any]) -> str:
    rows = [
        f"| {markdown(name)} | {dtype} | {' × '.join('any' if size is None else str(size) for size in shape) or '1'} |"
        for name, dtype, shape in tensors
    ]
    return "\n".join([f"| {role} | Type | Shape |", "|---|---|---|", *rows])


def _bounds(programs: Sequence[ProgramBounds], gaps: Mapping[str, str]) -> str:
    lines = ["A call must fit one of these programs, and is an error otherwise. No axis may be empty.", ""]
    for number, program in enumerate(programs, 1):
        sizes = ", ".join(f"`{bound}`" for bound in program.sizes) or "Any sizes"
        values = ", for one side of a branch on values, such as a mask with padding" if program.reads_values else ""
        lines.append(f"{number}. {sizes}{values}")
    for why, inputs in gaps.items():
        lines += ["", markdown(f"There is none for {inputs}, where {why}.")]
    return "\n".join(lines)


def _text_settings(problem: Problem) -> tuple[Any, str, int | None, bool]:
    """The tokenizer, and the prefix, the greatest length and the lower case with which the run read texts."""
    model = problem.model
    if sentence_models.is_one(model):
        whole: Any = model
        prefix = whole.prompts.get(whole.default_prompt_name) or ""
        return whole.tokenizer, prefix, whole.max_seq_length, bool(getattr(whole[0], "do_lower_case", False))
    data, conventions = ((problem.serving or {}).get(key) or {} for key in ("data", "conventions"))
    return problem.processor, data.get("prefix") or "", data.get("max_length"), bool(conventions.get("lower_case"))


def _tokenizing(names: Sequence[str], problem: Problem) -> list[str] | None:
    tokenizer, prefix, longest, lowers = _text_settings(problem)
    if getattr(tokenizer, "pad_token_id", None) is None:
        return None
    longest = longest or tokenizer.model_max_length
    side = "" if tokenizer.padding_side == "right" else ', direction="left"'
    text = f"{prefix!r} + text" if prefix else "text"
    text = f"({text}).lower()" if lowers else text
    return [
        'tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")',
        f"tokenizer.enable_padding(pad_id={tokenizer.pad_token_id}{side})",
        f"tokenizer.enable_truncation({longest})" if longest < 2**31 else "tokenizer.no_truncation()",
        'texts = ["A first text.", "A second text, which is longer."]',
        f"rows = tokenizer.encode_batch({'texts' if text == 'text' else f'[{text} for text in texts]'})",
        "outputs = model(",
        *(f"    {name}=np.array([row.{_FROM_TOKENIZER[name]} for row in rows])," for name in names),
        ")",
    ]


def _loading(with_tokenizer: bool) -> list[str]:
    return [
        "import sys",
        "",
        "import numpy as np",
        *(["from tokenizers import Tokenizer"] if with_tokenizer else []),
        "",
        'folder = "path/to/this/folder"',
        "sys.path.insert(0, folder)",
        "import autoq_runtime",
        "",
        "model = autoq_runtime.load(folder)",
    ]


def _python(engine: EngineModel, shapes: Sequence[tuple[int, ...]], problem: Problem, files: Collection[str]) -> str:
    names = [name for name, _, _ in engine.inputs]
    takes_text = "tokenizer.json" in files and _FROM_TOKENIZER.keys() >= set(names)
    tokenizing = _tokenizing(names, problem) if takes_text else None
    by_name = all(name.isidentifier() and not keyword.iskeyword(name) for name in names)
    arrays = [
        f'    {f"{name}=" if by_name else ""}np.ones({shape}, "{dtype}"),'
        for (name, dtype, _), shape in zip(engine.inputs, shapes, strict=True)
    ]
    lines = [
        *_loading(bool(tokenizing)),
        *(tokenizing or ["outputs = model(", *arrays, ")"]),
        "print({name: array.shape for name, array in outputs.items()})",
    ]
    return "\n".join(["```python", *lines, "```"])


def _c(engine: EngineModel, shapes: Sequence[tuple[int, ...]]) -> str:
    arrays, tensors = [], []
    for place, ((name, numpy_dtype, _), shape) in enumerate(zip(engine.inputs, shapes, strict=True)):
        dtype = numpy_dtype.name
        count, sizes = math.prod(shape), ", ".join(map(str, shape or [0]))
        arrays += [
            f"    static {_C_TYPES.get(dtype, f'{dtype}_t')} values_{place}[{count}];",
            f"    for (int i = 0; i < {count}; i++) values_{place}[i] = 1;",
        ]
        fields = f".type = AUTOQ_{dtype.upper()}, .rank = {len(shape)}, .shape = {{{sizes}}}, .data = values_{place}"
        tensors.append(f"        {{.name = {json.dumps(name, ensure_ascii=False)}, {fields}}},")
    lines = [
        "#include <stdio.h>",
        "",
        '#include "autoq.h"',
        "",
        "int main(void) {",
        *arrays,
        "    autoq_tensor inputs[] = {",
        *tensors,
        "    };",
        "    autoq_model *model;",
        "    autoq_tensor *outputs;",
        "    autoq_error error;",
        '    if (autoq_open("model.autoq", NULL, &model, &error) ||',
        f"        autoq_run(model, inputs, {len(tensors)}, &outputs, &error)) {{",
        '        fprintf(stderr, "%s\\n", error.message);',
        "        return 1;",
        "    }",
        '    printf("%s has %d axes\\n", outputs[0].name, (int)outputs[0].rank);',
        "    autoq_release(outputs);",
        "    autoq_close(model);",
        "}",
    ]
    build = 'cc main.c -Iinclude -Llib -lautoq -Wl,-rpath,"$PWD/lib" -o main && ./main'
    return "\n".join(["```c", *lines, "```", "", "In this folder:", "", "```sh", build, "```"])


def _generating(generating: Generating, problem: Problem, files: Collection[str]) -> str:
    policy, (ids, _, new_tokens) = generating.stored.policy, generating.probes[0]
    prompt, has_tokenizer = ids[0, :_EXAMPLE_TOKENS].tolist(), "tokenizer.json" in files
    if not policy.positions or policy.positions > 2 * _EXAMPLE_NEW_TOKENS:
        new_tokens = _EXAMPLE_NEW_TOKENS
    python = [f"print(model.generate(np.array([{prompt}]), max_new_tokens={new_tokens}))"]
    if has_tokenizer:
        python = [
            'tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")',
            f"ids = np.array([tokenizer.encode({_text_settings(problem)[1] + 'A first text.'!r}).ids])",
            f"print(tokenizer.decode(model.generate(ids, max_new_tokens={new_tokens})[0].tolist()))",
        ]
    c = [
        f"int64_t ids[] = {{{', '.join(map(str, prompt))}}};",
        f"autoq_tensor prompt = {{.type = AUTOQ_INT64, .rank = 2, .shape = {{1, {len(prompt)}}}, .data = ids}};",
        "autoq_tensor *tokens;",
        f"autoq_generation options = {{.max_new_tokens = {new_tokens}}};",
        "if (autoq_generate(model, &prompt, NULL, &options, &tokens, &error)) puts(error.message);",
        "autoq_release(tokens);",
    ]
    facts = [
        "Each row of the result has its prompt and then the new tokens. Pad a batch on the left, and give its "
        "`attention_mask`."
        if policy.continues_prompts
        else "Each row of the result has the decoder's first token and then the answer. Give a padded batch's "
        "`attention_mask`.",
        f"It searches {policy.choice.beams} beams unless it is given `num_beams`." if policy.choice.beams > 1 else "",
        "With `temperature`, `top_k` or `top_p` it draws tokens, and the same `seed` draws the same.",
        f"The model has {policy.positions} positions." if policy.positions else "",
    ]
    blocks = ["```python", *_loading(has_tokenizer), *python, "```", "", "In C, with a model that is open:", ""]
    return "\n".join([" ".join(filter(None, facts)), "", *blocks, "```c", *c, "```"])


def engine_card(
    engine: EngineModel,
    written: WrittenEngine,
    facts: Mapping[str, Any] | None,
    verdict: Verdict,
    on_generation: Sequence[str],
    setup: Setup,
    files: Collection[str],
) -> str:
    """`on_generation` are sentences, for a model that generates."""
    sections = {
        "Verdict": _verdict(facts, verdict, engine.file.stat().st_size),
        "Inputs and outputs": f"{_table('Input', engine.inputs)}\n\n{_table('Output', engine.outputs)}",
        "Bounds": _bounds(written.bounds, written.gaps),
        "Python": _python(engine, written.example_shapes, setup.problem, files),
        "C": _c(engine, written.example_shapes),
    }
    if on_generation:
        sections["Generation"] = markdown(" ".join(on_generation))
    if not isinstance(written.generation, str):
        sections["Generation"] += f"\n\n{_generating(written.generation, setup.problem, files)}"
    text = "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())
    return f"{CARD_TITLE}\n\nThis folder has its own runtime, and needs no torch.\n{text}"
