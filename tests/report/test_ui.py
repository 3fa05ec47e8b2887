"""Drives a real MLflow server in Chromium. Set SCREENSHOTS to a folder to keep what it saw."""

import os
import re
import shutil
from pathlib import Path

import pytest
import servers
import small
from playwright.sync_api import expect, sync_playwright

pytestmark = [pytest.mark.ui, pytest.mark.filterwarnings("ignore")]
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SPLITS = {name: [small.tokens(4, 6)] for name in ("calibration", "validation", "holdout")}


def test_a_run_can_be_reviewed_with_no_internet(unchecked, untimed, tmp_path):
    uri, shots = f"sqlite:///{tmp_path}/mlflow.db", Path(os.environ.get("SCREENSHOTS", tmp_path))
    result = small.tuner(metric="cosine", tracking_uri=uri, trials=8).tune()
    picked = result.deliver(1 + (result.trial == 1))
    second = small.tuner(small.bert(), **SPLITS, metric="cosine", tracking_uri=uri, trials=2).tune()
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "install Chromium to run this test"
    expect.set_options(timeout=60_000)
    with servers.tracking_server(uri) as (url, _), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(
            viewport={"width": 1280, "height": 950}
        )
        parent = f"{url}/#/experiments/1/runs/{result.to_dict()['mlflow']['run_id']}"
        page.goto(parent)
        expect(page.get_by_text("Certified: trial").first).to_be_visible()
        expect(page.get_by_role("link", name="trial 1: uniform dynamic")).to_be_visible()
        page.screenshot(path=shots / "parent.png")

        page.get_by_role("link", name="trial 1: uniform dynamic").click()
        expect(page.get_by_text("layer.2", exact=True)).to_be_visible()
        expect(page.get_by_text("latency_p90_ms").first).to_be_visible()
        page.screenshot(path=shots / "trial.png")

        page.goto(f"{parent}/artifacts/front.html")
        frame = page.frame_locator("iframe").first
        expect(frame.get_by_text("budget", exact=True)).to_be_visible()
        points = frame.locator(".point")
        expect(points).to_have_count(int(result.trials["metric"].count()) + 3)  # two floats and the delivered
        expect(points.last).to_contain_text(f"Trial {result.trial}")
        page.screenshot(path=shots / "front.png")

        page.goto(f"{url}/#/experiments/1/runs/{second.to_dict()['mlflow']['run_id']}/artifacts/front.html")
        for name, drawn in ("sensitivity", "rect:has(title)"), ("plan", "th:text('in float because')"):
            page.get_by_text(f"{name}.html", exact=True).click()
            expect(frame.locator(drawn).first).to_be_in_viewport(ratio=0.9)
            page.screenshot(path=shots / f"{name}.png")

        page.goto(f"{url}/#/experiments/1/runs")
        expect(page.get_by_role("link", name=re.compile(r"^certified \d+% size, trial")).first).to_be_visible()
        for title in "Sequential, cosine within", "BertForSequenceClassification, cosine within":
            expect(page.get_by_text(title).first).to_be_visible()
        page.screenshot(path=shots / "runs.png")
        page.goto(f"{url}/#/experiments/1/models")
        expect(page.get_by_text("current, by autoq")).to_have_count(2)
        expect(page.get_by_text("picked, by autoq")).to_be_in_viewport()
        page.screenshot(path=shots / "models.png")
        for own, standing in (result, "Current: "), (picked, "Picked by hand: "):
            page.goto(f"{url}/#/experiments/1/models/{own.to_dict()['mlflow']['model_uri'].removeprefix('models:/')}")
            for words in f"trial {own.trial} {own.verdict}", standing, "holdout_drop":
                expect(page.get_by_text(words).first).to_be_visible()
        page.screenshot(path=shots / "model.png")
