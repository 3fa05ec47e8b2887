"""The graphs in the manual are those that its example prints."""

import logging

import pytest
from small import ROOT
from test_docs import blocks

from autoq.quant.kernels.engine import engine


@pytest.mark.skipif(engine() is None, reason="no engine")
def test_the_example_prints_the_graphs_that_the_page_shows(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("autoq.engine"), "handlers", [])
    page = ROOT / "docs/engine.md"
    exec(blocks(page, "python")[0], {"__name__": "example"})
    captured, optimized = (block.strip() for block in blocks(page, "text"))
    assert caplog.messages[0].endswith(captured) and caplog.messages[-1].endswith(optimized)
