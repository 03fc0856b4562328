"""The dashboard over workers whose /metrics the tests write."""

import itertools
import re
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hisparse.histogram import BOUNDS, Histogram
from hisparse.metrics.dashboard.remote import Remote
from hisparse.metrics.dashboard.watch import Watch
from tests.ports import free_port
from tests.programs import browse, drawn
from tests.servers import KEY, Process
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
DECODE, PREFILL = (f'step_seconds_total{{kind="{kind}"}}' for kind in ("decode", "prefill"))


def exposition(series, seconds):
    return "".join(
        f"hisparse_{name} {value * seconds if '_total' in name or '_bucket' in name else value}\n"
        for name, value in series.items()
    )


def watched(*texts, period=2):
    """The cards of a watch that has read these replies."""
    replies, clock = iter(texts), [0]
    watch = Watch("w", lambda: text_string_to_metric_families(next(replies)), lambda: clock[0])
    for _ in texts:
        clock[0] += period
        watch.poll()
    return watch.cards()


def summary_of(watch):
    (card,) = watch.cards()
    return card.summary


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
    (_, point) = watched(exposition(DECODING, 100), exposition(DECODING, 102))[0].history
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
        ({}, "busy", "Compute is the limit: waiting for rows takes only 5%"),
        ({"wrong_rows_total": 1}, "failing", "self-check found wrong rows"),
        ({"fetch_wait_seconds_total": 0.4}, "limited", "40% of the step time, with 20.0% of rows missing"),
        ({'step_seconds_total{kind="prefill"}': 3}, "limited", "Prefill is the limit: it takes 75%"),
        ({'admission_blocked{pool="gpu"}': 1, "requests_waiting": 3}, "limited", "GPU pool is full, with 3"),
        ({'admission_blocked{pool="requests"}': 1, "requests_waiting": 1}, "limited", "request slots"),
        ({'pool_reclaimable_bytes{pool="host"}': 0, "requests_waiting": 1}, "limited", "host pool is full"),
        ({DECODE: 0.1, "requests_running": 0}, "ok", "Demand is the limit: steps take only 10%"),
        ({DECODE: 0.4}, "busy", "Compute is the limit"),
        (
            {'step_seconds_total{kind="decode"}': 0, 'step_seconds_total{kind="prefill"}': 1},
            "busy",
            "all steps",
        ),
        ({"requests_importing": 9}, "limited", "9 requests still arriving"),
        ({'transfer_failures_total{fault="timeout"}': 1}, "failing", "(timeout)"),
        ({'transfer_failures_total{fault="cancelled"}': 1}, "busy", "Compute"),
        ({"generated_tokens_total": 0, DECODE: 0}, "busy", "a step has been running for 2 s"),
        ({"generated_tokens_total": 0, "requests_running": 0}, "idle", "no requests"),
        ({"requests_waiting": float("nan"), "requests_importing": float("inf")}, "busy", "Compute"),
    ],
)
def test_the_sentence_names_the_limit(changes, state, words):
    summary = watched(*(exposition(DECODING | changes, seconds) for seconds in (10, 12)))[0].summary
    assert summary.state == state and words in summary.sentence


def test_two_scrapes_of_a_real_vllm_with_the_connector():
    """Between them it prefilled 250 tokens and generated 10. Other metrics are cut from the files."""
    scrapes = (ROOT / "tests/vllm_metrics" / name for name in ("earlier.txt", "later.txt"))
    summary = watched(*(path.read_text() for path in scrapes))[0].summary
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
    assert (summary.about, summary.offload, summary.state) == ("vLLM · v4", "on", "ok")


def test_each_rank_of_a_vllm_has_a_card_which_outlasts_a_gap():
    def scrape(seconds, ranks=("10", "2")):
        return "".join(
            f'vllm:generation_tokens_total{{engine="{rank}"}} {int(rank) * seconds}\n'
            f'vllm:num_requests_running{{engine="{rank}"}} 20\n'
            f'vllm:num_requests_waiting{{engine="{rank}"}} {int(rank == "2")}\n'
            f'vllm:kv_cache_usage_perc{{engine="{rank}"}} {0.95 if rank == "2" else 0.1}\n'
            for rank in ranks
        )

    full, easy = (card.summary for card in watched("", scrape(0), scrape(2)))
    assert (full.name, full.offload, full.values["generated_tokens"]) == ("w rank 2", "off", 2)
    assert "GPU pool is full" in full.sentence and (easy.state, easy.values["generated_tokens"]) == ("ok", 10)
    for last, states in (("", ["unreachable"] * 2), (scrape(2, ["2"]), ["limited", "unreachable"])):
        assert [card.summary.state for card in watched(scrape(0), last)] == states
    assert "more than 256 ranks" in watched(scrape(0, range(257)))[0].summary.sentence


@pytest.mark.parametrize(
    ("arriving", "words"),
    [(3, "3 requests still arriving"), (1, "GPU pool is full, with 2 requests waiting")],
)
def test_a_vllms_imports_are_not_taken_for_requests_that_lack_memory(arriving, words):
    stages = {"in_progress": arriving, "waiting_to_start": 3 - arriving, "completed_waiting": 0}
    scrape = "vllm:num_requests_running 0\nvllm:num_requests_waiting 3\nvllm:kv_cache_usage_perc 0.95\n"
    scrape += "".join(f'vllm:num_requests_kv_fetch_by_stage{{stage="{s}"}} {n}\n' for s, n in stages.items())
    summary = watched(scrape, scrape)[0].summary
    assert (summary.values["importing"], summary.values["waiting"]) == (arriving, 3 - arriving)
    assert words in summary.sentence


@pytest.mark.parametrize(
    ("chunks", "words"), [(20, "a prefill has been running for 190 s"), (5, "No step has ended in 140 s")]
)
def test_a_long_prompt_in_vllm_is_stuck_only_once_its_chunks_stop(chunks, words):
    fixed = "vllm:num_requests_running 1\nvllm:generation_tokens_total 0\n"
    scrapes = (f"{fixed}vllm:kv_cache_usage_perc {min(n, chunks) / 100}\n" for n in range(20))
    assert words in watched(*scrapes, period=10)[0].summary.sentence


def stepping(seconds, step_seconds, start=0):
    """A reply for each second of a worker whose every step decodes 48 tokens."""
    per_step = DECODING | {"generated_tokens_total": 48, DECODE: step_seconds}
    return [exposition(per_step, second // step_seconds) for second in range(start, seconds)]


@pytest.mark.parametrize("start", [0, 11])
def test_the_work_of_long_steps_is_drawn_when_it_happened(start):
    (card,) = watched(*stepping(52, 16, start), period=1)
    rates = [point.values.get("generated_tokens") for point in card.history]
    assert rates == [None, *[pytest.approx(3)] * (48 - start), None, None, None]
    assert card.history[-1].values["running"] == 4 and card.summary.values["generated_tokens"] == 3


def test_long_steps_are_busy_all_along_and_only_an_endless_one_is_stuck():
    replies = stepping(40, 16)
    for end in range(2, 40, 3):
        summary = watched(*replies[:end], period=1)[0].summary
        assert summary.state == "busy" and "Compute is the limit" in summary.sentence
    (card,) = watched(*stepping(400, 1000), period=1)
    assert "No step has ended in 399 s" in card.summary.sentence and len(card.history) == 300


def test_a_long_prefill_takes_the_time_and_not_the_decode_steps_after_it():
    def reply(prefilled, decoded):
        counts = {PREFILL: 10 * prefilled, "prefill_tokens_total": 5000 * prefilled, DECODE: decoded / 100}
        return exposition(counts | {"requests_running": 1, "generated_tokens_total": decoded}, 1)

    (card,) = watched(*[reply(0, 0)] * 10, reply(1, 10), period=1)
    assert [point.values["prefill_tokens"] for point in card.history[1:]] == [pytest.approx(500)] * 10
    assert [point.values["generated_tokens"] for point in card.history[1:]] == [0] * 9 + [2]


def test_an_alarm_outlasts_quiet_a_gap_and_a_restart_and_counts_each_fault_once():
    def reply(wrong, steps):
        return exposition({"wrong_rows_total": wrong, "steps_total": steps}, 1)

    replies = [reply(2, 5), *[reply(3, 9)] * 7, "", reply(3, 9), reply(1, 1), *[reply(1, 2)] * 7]
    summary = watched(*replies)[0].summary
    assert summary.state == "idle" and [alarm.count for alarm in summary.alarms] == [4]


def test_a_99th_percentile_is_within_a_sixth_of_the_true_one():
    def reply(histogram):
        below = zip(BOUNDS, itertools.accumulate(histogram.counts.get(le, 0) for le in BOUNDS), strict=True)
        return exposition({f'time_per_token_seconds_bucket{{le="{le}"}}': n for le, n in below}, 1)

    for seconds in np.geomspace(0.002, 600, 60):
        (histogram := Histogram()).add(seconds, 100)
        found = watched(reply(Histogram()), reply(histogram))[0].summary.values["time_per_token_p99"]
        assert found == pytest.approx(seconds, rel=1 / 6)


def test_a_restart_gives_no_negative_rate_and_history_is_bounded():
    (card,) = watched(*(exposition(DECODING, seconds) for seconds in (*range(100, 720, 2), 2, 4)))
    rates = [point.values.get("generated_tokens") for point in card.history]
    assert rates == [200] * 298 + [None, 200]


def test_a_worker_that_keeps_a_reading_open_is_unreachable():
    clock = [0]
    watch = Watch("w", list, lambda: clock[0])
    assert summary_of(watch).state == "starting"
    clock[0] = 11
    assert summary_of(watch).state == "unreachable"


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
        assert summary_of(watch).state == "unreachable" and words in summary_of(watch).sentence
        watch.poll(), watch.poll()
        assert summary_of(watch).state == "busy"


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


def read_by_keyboard(page):
    chart = page.get_by_role("slider", name="Host link")
    page.get_by_role("slider", name="Miss rate by layer").press("Tab")
    page.keyboard.press("Home")
    assert chart.get_attribute("aria-valuetext").endswith("to the GPU \N{EN DASH}, to the host \N{EN DASH}")
    page.keyboard.press("ArrowRight")
    assert chart.get_attribute("aria-valuenow") == "2"
    assert re.search(r"to the GPU [\d.]+ GiB/s", page.locator(".readout:visible").inner_text())


def follows_the_colour_scheme(page):
    """Charts are drawn on a canvas, which no style sheet reaches."""

    def is_light(expression):
        return page.evaluate(f"echarts.color.lum({expression}, 0) > 0.5")

    chart = "echarts.getInstanceByDom(document.querySelector('.plot')).getOption().legend[0].textStyle.color"
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        wait_until(lambda dark=scheme == "dark": is_light(chart) == dark, 10)
        assert is_light("getComputedStyle(document.body).backgroundColor") != is_light(chart)


def test_the_page_shows_several_workers_and_their_labels_as_text(tmp_path):
    def good(headers):
        known = headers["Authorization"] == f"Bearer {KEY}"
        return (200, exposition(DECODING, time.monotonic())) if known else (401, "")

    def hostile(headers):
        series = {
            f'worker_info{{role="{HOSTILE}",device="</span>",offload="auto"}}': 1,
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
            assert dashboard.request("/dashboard/data", key=None)[0] == 401
            with browse(dashboard.url) as (page, problems):
                page.get_by_label("API key").fill(KEY)
                page.get_by_role("button", name="Show").click()
                cards = page.locator(".worker")
                wait_until(
                    lambda: cards.locator(".state").all_inner_texts() == ["busy", "alarm", "unreachable"]
                )
                assert "20%" in cards.nth(0).inner_text() and "refused" in cards.nth(2).inner_text()
                assert cards.nth(1).inner_text().count(HOSTILE) == 2
                assert drawn(page)["Miss rate"]["miss_rate"][-1][1] == pytest.approx(0.2)
                assert HOSTILE in page.locator(".alarm").inner_text()
                assert "offload auto" in cards.nth(1).inner_text()
                read_by_keyboard(page)
                follows_the_colour_scheme(page)

                cards.nth(1).click()
                wait_until(lambda: "Host link" not in drawn(page))
                heat_map = page.get_by_role("slider", name="Miss rate by layer")
                heat_map.hover(position={"x": heat_map.bounding_box()["width"] - 20, "y": 100})
                wait_until(lambda: f"Layer {HOSTILE} at" in heat_map.inner_text())
                assert page.locator("img").count() == 0

                page.get_by_role("button", name="transfers", exact=True).click()
                page.reload()
                wait_until(lambda: page.locator("#chosen").inner_text() == second.removeprefix("http://"))
                assert page.locator("h3:visible").all_inner_texts() == ["Transfers", "Time per transfer"]
                page.go_back()
                wait_until(lambda: page.locator("h3:visible").count() == 12)

                cards.nth(2).click()
                wait_until(lambda: drawn(page) == {})
                assert problems == []
                dashboard.process.terminate()
                assert dashboard.process.wait(60) == 0
                wait_until(lambda: "Unreachable" in page.get_by_role("status").inner_text())
