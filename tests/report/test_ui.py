"""Drives a real MLflow server in Chromium. Set SCREENSHOTS to a folder to keep what it saw."""

import os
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


def test_a_run_can_be_reviewed_with_no_internet(tmp_path):
    uri, shots = f"sqlite:///{tmp_path}/mlflow.db", Path(os.environ.get("SCREENSHOTS", tmp_path))
    result = small.tuner(metric="cosine", tracking_uri=uri, trials=8).tune()
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "install Chromium to run this test"
    expect.set_options(timeout=60_000)
    with servers.tracking_server(uri) as (url, _), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(
            viewport={"width": 1500, "height": 950}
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
        expect(frame.locator(".annotation-text", has_text="budget")).to_be_visible()
        points = frame.locator(".scatterlayer .point")
        expect(points).to_have_count(
            int(result.trials["metric"].count()) + 2
        )  # float and the delivered one are marked too
        points.last.hover(force=True)
        expect(frame.locator(".hovertext")).to_contain_text("Trial")
        page.screenshot(path=shots / "front.png")

        for name, drawn in ("sensitivity", ".heatmaplayer image"), ("plan", "tbody tr"):
            page.get_by_text(f"{name}.html", exact=True).click()
            expect(frame.locator(drawn).first).to_be_visible()
            page.screenshot(path=shots / f"{name}.png")
