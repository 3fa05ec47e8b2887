"""The examples in the manual run, and its reference leaves nothing out."""

import inspect
import re
from pathlib import Path

import pytest
import small

import autoq
from autoq import config
from autoq.config_file import read_config

PAGES = [small.ROOT / "README.md", *sorted(small.ROOT.glob("docs/*.md"))]
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("untimed")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


IN_PYTHON = [page for page in PAGES if blocks(page, "python") and page.name != "serving.md"]  # which has its own test


@pytest.mark.parametrize("page", IN_PYTHON, ids=lambda page: page.name)
def test_python_examples_run(page):
    """The examples take `model` and the three splits as the reader's own."""
    names = {"__name__": "example", "model": small.mlp(), **small.data()}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), names)
    assert len(names) > 6


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")], ids=lambda page: page.name)
def test_yaml_examples_are_valid(page):
    for block in blocks(page, "yaml"):
        given = "".join(
            f"{key}: {{factory: 'f.py:f'}}\n" for key in ("model", "data") if not re.search(rf"^{key}:", block, re.M)
        )
        Path("example.yaml").write_text(given + block)
        assert read_config(Path("example.yaml")).output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_links_exist(page):
    for command, rest in re.findall(r"^autoq (\w+)(.*)", "".join(blocks(page, "sh")), re.MULTILINE):
        usage = small.cli(command, "--help")
        assert usage.exit_code == 0 and all(flag in usage.stdout for flag in re.findall(r"--[a-z-]+", rest))
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_the_reference_names_every_key_and_argument():
    keys = {key for section in config.Section.__subclasses__() for key in section.model_fields}
    assert not [key for key in keys if not re.search(rf"\b{key}\b", (small.ROOT / "docs/config.md").read_text())]
    names = [*autoq.__all__, *inspect.signature(autoq.Tuner).parameters]
    assert not [name for name in names if name not in (small.ROOT / "docs/api.md").read_text()]
