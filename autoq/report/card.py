"""The model card in a saved folder."""

from collections.abc import Mapping, Sequence
from typing import Any

from autoq.report.description import in_markdown


def _workload(own: Mapping[str, Any]) -> str:
    shapes = ", ".join("×".join(map(str, shape)) for shape in own["shapes"])
    batches = f"{own['batches']} batches such as one" if own["batches"] > 1 else "one batch"
    generating = f", generating {own['new_tokens']} tokens" if own.get("new_tokens") else ""
    threads = f"{own['threads']} threads" + (f" for each of {own['workers']} callers" if own["workers"] > 1 else "")
    return f"The {own['statistic']} time of {batches} of {shapes or 'texts'}{generating}, on {threads}."


def card(facts: Mapping[str, Any], sentences: Sequence[str], source: Mapping[str, Any] | None, files: Any) -> bytes:
    machine, runs_code = facts["machine"], {"factory", "code"} & (source or {}).keys()
    further = ""
    if facts["runtime"] == "torch" and (source is None or source.get("withheld", {}).get("unknown")):
        further = ", float_architecture"
    elif facts["runtime"] == "torch" and runs_code:
        further = ", trust_code=True"
    code = ["import autoq", "", f'model = autoq.load("path/to/this/folder"{further})']
    if "transformers" in (source or {}) and any("tokenizer" in name or "processor" in name for name in files):
        code[1:1] = ["import transformers"]
        code.append('processor = transformers.AutoProcessor.from_pretrained("path/to/this/folder")')
    sections = {
        "Verdict": in_markdown(*sentences),
        "Workload": _workload(facts["workload"]),
        "Machine": in_markdown(f"{machine['cpu']}, {machine['system']}, torch {machine['torch']}.")
        + " The speed holds for this machine and workload; `autoq verify` checks another.",
        "Loading": "\n".join(["```python", *code, "```"]),
    }
    text = "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())
    return f"# A model quantized by autoq\n{text}".encode()
