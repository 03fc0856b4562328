"""A prefill and a decode server under load, seen through real Prometheus and a real browser."""

import json
import math
import re
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.ports import free_port
from tests.programs import Prometheus, browse, drawn, program
from tests.servers import KEY, Process, Server
from tests.support import ROOT, TINY_MODEL, random_tokens, wait_until, write_model

GRAFANA = json.loads((ROOT / "monitoring/grafana.json").read_text())


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("monitoring") / "toy", True, **TINY_MODEL)
    flags = ("--device", "cpu", "--offload", "always", "--chunk-mib", 1, "--import-path", "staged")
    with ExitStack() as stack:
        both = [stack.enter_context(Server(folder, folder.parent, *flags)) for _ in range(2)]
        yield [server.ready() for server in both]
        assert not any("Traceback" in server.log.read_text() for server in both)


def hand_over(servers):
    prompt = random_tokens(300)
    ticket = servers[0].complete(prompt, kv_transfer_params={"do_remote_decode": True})["kv_transfer_params"]
    reply = servers[1].complete(prompt, kv_transfer_params=ticket)
    assert "kv_transfer_error" not in reply
    return ticket, prompt


def total(server, name, **labels):
    families = text_string_to_metric_families(server.request("/metrics")[1].decode())
    samples = (sample for family in families for sample in family.samples)
    return sum(
        s.value for s in samples if s.name == f"hisparse_{name}" and labels.items() <= s.labels.items()
    )


def promtool(*arguments, **options):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, cwd=ROOT, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_usage_says_how_many_rows_a_request_fetched(servers):
    """Histories within top-k are fetched whole, once in each of two layers."""
    server, before = servers[0], total(servers[0], "cache_misses_total")
    assert server.complete(random_tokens(24), max_tokens=3)["usage"]["fetched_rows"] == 2 * 6
    assert server.complete(random_tokens(16), max_tokens=3, n=2)["usage"]["fetched_rows"] == 2 * 2 * 4
    assert server.complete(random_tokens(16), max_tokens=1)["usage"]["fetched_rows"] == 0
    assert total(server, "cache_misses_total") - before == 12 + 16


def test_the_key_guards_the_figures_but_not_the_page(servers):
    paths = ("/metrics", "/dashboard/data", "/dashboard", "/dashboard/page.js")
    assert [servers[0].request(path, key=None)[0] for path in paths] == [401, 401, 200, 200]
    assert servers[0].request("/dashboard/data?worker=1")[0] == 404


def test_transfers_are_counted_at_both_ends(servers):
    def counts():
        for server in servers:
            server.assert_idle()
        return [
            total(server, name, direction=direction)
            for name in ("transfer_bytes_total", "transfer_seconds_count")
            for server, direction in zip(servers, ("sent", "received"), strict=True)
        ]

    before = counts()
    hand_over(servers)
    sent, received, *transfers = (after - first for first, after in zip(before, counts(), strict=True))
    assert sent == received > 0 and transfers == [1, 1]


def test_promtool_accepts_the_metrics_and_the_rules_and_each_alert_fires(servers):
    # Its style rules forbid the colon that routers expect.
    promtool("check", "metrics", input=servers[0].request("/metrics")[1].replace(b"vllm:", b"vllm_"))
    promtool("check", "rules", "monitoring/alerts.yml")
    promtool("test", "rules", "tests/alerts.test.yml")


def test_the_manual_the_rules_and_grafana_name_the_metrics_that_exist(servers):
    real = set(re.findall(r"# TYPE (\S+)", servers[0].request("/metrics")[1].decode()))
    for file in ("monitoring/alerts.yml", "monitoring/grafana.json"):
        named = re.findall(r"hisparse_\w+", (ROOT / file).read_text())
        assert named and {name.removesuffix("_bucket") for name in named} <= real
    manual = (ROOT / "docs/metrics.md").read_text()
    assert [name for name in real if f"`{name.removeprefix('hisparse_')}`" not in manual] == []


def test_prometheus_scrapes_loaded_servers_and_every_grafana_query_has_data(servers, tmp_path):
    def scraped(expression):
        assert prometheus.process.poll() is None, prometheus.log.read_text()
        with suppress(OSError):
            return prometheus.request("/-/ready")[0] == 200 and prometheus.query(expression)

    with Prometheus(servers, tmp_path) as prometheus:
        wait_until(lambda: scraped("count(count_over_time(hisparse_worker_info[1m]) >= 2) == 2"))
        before, failures = (
            total(servers[1], f"{name}_total") for name in ("generated_tokens", "transfer_failures")
        )
        for _ in range(3):
            ticket, prompt = hand_over(servers)
        assert "kv_transfer_error" in servers[1].complete(prompt, kv_transfer_params=ticket)  # It is spent.
        decoder = f'{{instance="127.0.0.1:{servers[1].port}"}}'
        wait_until(lambda: scraped(f"hisparse_generated_tokens_total{decoder} == {before + 4 * 8}"))
        assert prometheus.query(f"sum(hisparse_transfer_failures_total{decoder})") == [({}, failures + 1)]

        queries = [target["expr"] for panel in GRAFANA["panels"] for target in panel["targets"]]
        assert len(queries) > len(GRAFANA["panels"]) > 10
        for query in queries:
            found = prometheus.query(query.replace("$instance", ".*").replace("$__rate_interval", "5m"))
            assert any(math.isfinite(value) for _, value in found), query
        metric, label = re.fullmatch(
            r"label_values\((.*), (.*)\)", GRAFANA["templating"]["list"][1]["query"]
        ).groups()
        assert len({labels[label] for labels, _ in prometheus.query(metric)}) == 2
        wait_until(lambda: scraped('ALERTS{alertname="HisparseTransfersFailing", alertstate="firing"}'))


def test_a_servers_page_asks_for_the_key_and_draws_every_chart(servers):
    with browse(f"{servers[1].url}/dashboard") as (page, problems):
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button", name="Show").click()
        page.locator(".worker").wait_for()
        hand_over(servers)
        wait_until(lambda: len(drawn(page)) == page.locator("section").count() == 12)
        charts = drawn(page)
        assert {layer for _, layer, _ in charts["Miss rate by layer"]["layers"]} == {0, 1}
        assert max(rate or 0 for _, rate in charts["Transfers"]["received_bytes"]) > 0
        page.get_by_text("there are no requests").wait_for()
        page.set_viewport_size({"width": 360, "height": 700})
        wait_until(lambda: page.evaluate("document.querySelector('canvas').clientWidth") < 330)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        for scheme, is_dark in (("dark", True), ("light", False)):
            page.emulate_media(color_scheme=scheme)
            colours = page.evaluate("(s => [s.backgroundColor, s.color])(getComputedStyle(document.body))")
            assert [int(re.search(r"\d+", colour)[0]) < 128 for colour in colours] == [is_dark, not is_dark]
        assert problems == []


@pytest.mark.long
def test_the_demo_runs_more_of_one_load_offloaded_than_resident_and_ends_on_sigterm(tmp_path):
    port = free_port()
    command = [sys.executable, "-m", "hisparse", "demo", "--dashboard", "--port", port, "--device", "cpu"]
    with Process([*command, "--layers", 3, "--context", 1000], port, tmp_path / "demo.log") as demo:

        def busy():
            assert demo.process.poll() is None, demo.log.read_text()
            with suppress(OSError):
                resident, offloaded = demo.request("/dashboard/data")[1]["workers"]
                return (
                    (resident["offload"], offloaded["offload"]) == ("never", "always")
                    and "The GPU pool is full" in resident["sentence"]
                    and resident["values"]["generated_tokens"]
                    and offloaded["values"].get("miss_rate")
                    and offloaded["values"]["running"] == 8 > resident["values"]["running"]
                )

        wait_until(busy, 300)
        demo.process.terminate()
        assert demo.process.wait(60) == 0 and f"{demo.url}/dashboard" in demo.log.read_text()
