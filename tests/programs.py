"""Prometheus and Chromium, for the tests that drive them. scripts/install-monitoring.sh installs both."""

import json
import os
import shutil
import urllib.parse
from contextlib import contextmanager

import pytest

from tests.ports import free_port
from tests.servers import KEY, Process
from tests.support import ROOT


def program(name):
    if path := shutil.which(name):
        return path
    (pytest.fail if os.environ.get("HISPARSE_REQUIRE_PROGRAMS") else pytest.skip)(f"needs {name}")


class Prometheus(Process):
    def __init__(self, workers, folder):
        job = {
            "job_name": "hisparse",
            "authorization": {"credentials": KEY},
            "static_configs": [{"targets": [f"127.0.0.1:{worker.port}" for worker in workers]}],
        }
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(ROOT / "monitoring/alerts.yml")],
            "scrape_configs": [job],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))  # JSON is YAML.
        port = free_port()
        flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
        command = [program("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"]
        super().__init__(command, port, folder / "prometheus.log")

    def query(self, expression):
        """Each series' labels and value."""
        status, reply = self.request(f"/api/v1/query?query={urllib.parse.quote(expression)}")
        assert status == 200, (expression, reply)
        return [(series["metric"], float(series["value"][1])) for series in reply["data"]["result"]]


@contextmanager
def browse(url):
    """A page, and a list that gathers its errors and its requests to any other place."""
    chromium, origin, problems = program("chromium"), url.split("/dashboard")[0], []
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(viewport={"width": 1440, "height": 1000})
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.startswith(origin) or problems.append(request.url))
        page.goto(url)
        yield page, problems
        browser.close()


def rows(page):
    """The requests that the page lists, each by column."""
    names, *cells = page.eval_on_selector_all(
        "#requests tr", "rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    )
    return [dict(zip(names, own, strict=True)) for own in cells]


def drawn(page):
    """The data of each chart that shows, by its title and then by series."""
    return page.evaluate("""() => Object.fromEntries([...document.querySelectorAll("section")]
        .filter((section) => section.querySelector(".empty").hidden)
        .map((section) => [
            section.querySelector("h3").textContent,
            Object.fromEntries(echarts.getInstanceByDom(section.querySelector(".plot")).getOption().series
                .filter(Boolean).map((series) => [series.id, series.data])),
        ]))""")
