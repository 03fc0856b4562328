"""The dashboard over workers whose /metrics the tests write."""

import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hisparse.metrics.dashboard.remote import Remote
from hisparse.metrics.dashboard.watch import Watch
from tests.programs import browse, drawn
from tests.servers import KEY, Process, free_port
from tests.support import ROOT, assert_one_line, wait_until

HOSTILE = "<img src=x onerror=alert(1)>"
# Counters are given as their increase per second.
DECODING = {
    "requests_running": 4,
    "requests_waiting": 0,
    "generated_tokens_total": 200,
    'step_seconds_total{kind="decode"}': 1,
    "fetch_wait_seconds_total": 0.05,
    'cache_misses_total{layer="2"}': 10,
    'cache_hits_total{layer="2"}': 60,
    'cache_resident_hits_total{layer="2"}': 30,
    'cache_misses_total{layer="4"}': 30,
    'cache_hits_total{layer="4"}': 70,
    'host_to_device_bytes_total{path="decode"}': 3 << 30,
    'pool_capacity_bytes{pool="host"}': 1000,
    'pool_used_bytes{pool="host"}': 950,
    'pool_reclaimable_bytes{pool="host"}': 700,
    'time_per_token_seconds_bucket{le="0.01"}': 0,
    'time_per_token_seconds_bucket{le="0.02"}': 160,
    'time_per_token_seconds_bucket{le="0.1"}': 200,
    'time_per_token_seconds_bucket{le="+Inf"}': 200,
}


def exposition(series, seconds):
    return "".join(
        f"hisparse_{name} {value * seconds if '_total' in name or '_bucket' in name else value}\n"
        for name, value in series.items()
    )


def watched(*texts):
    """A watch that has read these replies, two seconds apart."""
    replies, clock = iter(texts), [0]
    watch = Watch("w", lambda: text_string_to_metric_families(next(replies)), lambda: clock[0])
    for _ in texts:
        clock[0] += 2
        watch.poll()
    return watch


@contextmanager
def worker(reply):
    """`reply` takes the request's headers, and gives a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = reply(self.headers) if self.path == "/metrics" else (404, "")
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(body.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_rates_shares_and_percentiles():
    (_, point) = watched(exposition(DECODING, 100), exposition(DECODING, 102)).history()
    expected = {
        "generated_tokens": 200,
        "running": 4,
        "miss_rate": 0.2,
        "fetch_share": 0.05,
        "decode_share": 0.95,
        "host_used": 0.95,
        "host_held": 0.25,
        "host_to_device_bytes": 3 << 30,
        "time_per_token_p50": 0.01 + 0.01 * 100 / 160,
        "time_per_token_p99": 0.02 + 0.08 * 38 / 40,
        "gpu_used": None,
        "transfer_p50": None,
    }
    assert {name: point.values[name] for name in expected} == pytest.approx(expected)
    assert point.miss_rate_by_layer == {"2": 0.1, "4": 0.3}


@pytest.mark.parametrize(
    ("changes", "state", "words"),
    [
        ({}, "ok", "Compute is the limit: waiting for rows takes 5%"),
        ({"wrong_rows_total": 1}, "failing", "self-check finds wrong rows"),
        ({"fetch_wait_seconds_total": 0.4}, "limited", "40% of the step time, with 20.0% of rows missing"),
        ({'step_seconds_total{kind="prefill"}': 3}, "limited", "Prefill is the limit: it takes 75%"),
        ({'admission_blocked{pool="gpu"}': 1, "requests_waiting": 3}, "limited", "GPU pool is full, with 3"),
        ({'admission_blocked{pool="requests"}': 1, "requests_waiting": 1}, "limited", "request slots"),
        ({'pool_reclaimable_bytes{pool="host"}': 0, "requests_waiting": 1}, "limited", "host pool is full"),
        ({'step_seconds_total{kind="decode"}': 0.1}, "ok", "Demand is the limit: steps take only 10%"),
        (
            {'step_seconds_total{kind="decode"}': 0, 'step_seconds_total{kind="prefill"}': 1},
            "ok",
            "all steps",
        ),
        ({"requests_importing": 9}, "limited", "9 requests still arriving"),
        ({'transfer_failures_total{fault="timeout"}': 1}, "failing", "(timeout)"),
        ({'transfer_failures_total{fault="cancelled"}': 1}, "ok", "Compute"),
        ({"generated_tokens_total": 0}, "limited", "No token in 2 s"),
        ({"generated_tokens_total": 0, "requests_running": 0}, "idle", "no requests"),
        ({"requests_waiting": float("nan"), "requests_importing": float("inf")}, "ok", "Compute"),
    ],
)
def test_the_sentence_names_the_limit(changes, state, words):
    summary = watched(*(exposition(DECODING | changes, seconds) for seconds in (10, 12))).summary()
    assert summary.state == state and words in summary.sentence


def test_two_scrapes_of_a_real_vllm_with_the_connector():
    """Between them it prefilled 250 tokens and generated 10. Other metrics are cut from the files."""
    scrapes = (ROOT / "tests/vllm_metrics" / name for name in ("earlier.txt", "later.txt"))
    summary = watched(*(path.read_text() for path in scrapes)).summary()
    expected = {
        "generated_tokens": 10 / 2,
        "prefill_tokens": 250 / 2,
        "miss_rate": 64 / (64 + 506),
        "host_to_device_bytes": 4 * 64 * 584 / 2,
        "time_per_token_p50": 0.3 + 0.1 * 3.5 / 8,
        "host_used": 0,
        "fetch_share": None,
    }
    assert {name: summary.values[name] for name in expected} == pytest.approx(expected)
    assert (summary.about, summary.state) == ("vLLM · v4", "ok")


def test_a_restart_gives_no_negative_rate_and_history_is_bounded():
    watch = watched(*(exposition(DECODING, seconds) for seconds in (*range(100, 720, 2), 2, 4)))
    rates = [point.values.get("generated_tokens") for point in watch.history()]
    assert rates == [200] * 298 + [None, 200]


def test_a_worker_that_keeps_a_reading_open_is_unreachable():
    clock = [0]
    watch = Watch("w", list, lambda: clock[0])
    assert watch.summary().state == "starting"
    clock[0] = 11
    assert watch.summary().state == "unreachable"


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (401, "", "HTTP 401; it needs the right --api-key"),
        (302, "", "HTTP 302"),
        (200, "<html>Hello there</html>", "not in Prometheus's text format"),
        (200, "go_threads 3\n", "no metrics of hisparse or vLLM"),
        (200, "#" * (9 << 20), "limit of 8 MiB"),
        (200, "".join(f'hisparse_x{{layer="{n}"}} 1\n' for n in range(257)), "more than 256 label values"),
    ],
    ids=range(6),
)
def test_a_bad_reply_is_named_and_the_worker_can_come_back(status, body, words):
    replies = iter([(status, body), *((200, exposition(DECODING, seconds)) for seconds in (1, 2))])
    with worker(lambda headers: next(replies)) as url:
        watch = Watch("w", Remote(url))
        watch.poll()
        assert watch.summary().state == "unreachable" and words in watch.summary().sentence
        watch.poll(), watch.poll()
        assert watch.summary().state == "ok"


@pytest.mark.parametrize("address", ["h:1", "http://h:1/", "http://h:1/metrics", "http://h:1/v1"])
def test_the_usual_spellings_of_a_worker(address):
    assert (str(Remote(address).url), Remote(address).name) == ("http://h:1/metrics", "h:1")


def test_bad_arguments(run):
    for url in ("ftp://127.0.0.1", "http://", "127.0.0.1:port", "127.0.0.1:99999", "127.0.0.1 8000", ""):
        assert_one_line(run("dashboard", url), "is not a worker's URL")
    outcome = run("dashboard", "http://me:hunter2@127.0.0.1:1")
    assert_one_line(outcome, "no user name or password")
    assert "hunter2" not in outcome[2]
    assert_one_line(run("dashboard", *["127.0.0.1:1"] * 65), "at most 64")
    assert_one_line(run("dashboard", "127.0.0.1:1", "--api-key", "a b"), "API key")
    assert_one_line(run("demo", "--dashboard", "--json"), "--json")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for command in (("dashboard", "127.0.0.1:1"), ("demo", "--dashboard")):
            assert_one_line(run(*command, "--port", taken.getsockname()[1]), "cannot listen")


def test_the_page_shows_several_workers_and_their_labels_as_text(tmp_path):
    def good(headers):
        known = headers["Authorization"] == f"Bearer {KEY}"
        return (200, exposition(DECODING, time.monotonic())) if known else (401, "")

    def hostile(headers):
        series = {
            f'worker_info{{role="{HOSTILE}",device="</span>"}}': 1,
            f'cache_misses_total{{layer="{HOSTILE}"}}': 5,
            f'transfer_failures_total{{fault="{HOSTILE}"}}': 1,
        }
        return 200, exposition(series, time.monotonic())

    port = free_port()
    with worker(good) as first, worker(hostile) as second, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        urls = [first, second, f"127.0.0.1:{closed.getsockname()[1]}"]
        command = [sys.executable, "-m", "hisparse", "dashboard", *urls, "--port", port, "--api-key", KEY]
        with Process(command, port, tmp_path / "log") as dashboard:
            wait_until(lambda: "/dashboard" in dashboard.log.read_text(), 300)
            with browse(dashboard.url) as (page, problems):
                cards = page.locator(".worker")
                wait_until(
                    lambda: cards.locator(".state").all_inner_texts() == ["ok", "failing", "unreachable"]
                )
                assert "20%" in cards.nth(0).inner_text() and "refused" in cards.nth(2).inner_text()
                assert cards.nth(1).inner_text().count(HOSTILE) == 2
                assert drawn(page)["Miss rate"]["miss_rate"][-1][1] == pytest.approx(0.2)

                cards.nth(1).click()
                wait_until(lambda: "Host link" not in drawn(page))
                heat_map = page.get_by_role("img", name="Miss rate by layer")
                heat_map.hover(position={"x": heat_map.bounding_box()["width"] - 20, "y": 100})
                wait_until(lambda: f"Layer {HOSTILE} at" in heat_map.inner_text())
                assert page.locator("img").count() == 0

                cards.nth(2).click()
                wait_until(lambda: drawn(page) == {})
                assert problems == []
                dashboard.process.terminate()
                assert dashboard.process.wait(60) == 0
                wait_until(lambda: "Unreachable" in page.get_by_role("status").inner_text())
