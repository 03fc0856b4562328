"""Real workers are driven into trouble, and a real browser reads what the page says of it."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.ports import free_port
from tests.programs import browse, drawn
from tests.servers import KEY, Process, Server, exported
from tests.support import TINY_MODEL, random_tokens, wait_until, write_model

pytestmark = pytest.mark.long
STEP_SECONDS = 8  # Longer than the window of the rates.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("situations") / "toy", False, **TINY_MODEL)


@contextmanager
def page_of(server):
    with browse(f"{server.ready().url}/dashboard") as (page, problems):
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button", name="Show").click()
        page.locator('.worker[data-state="idle"]').wait_for()
        yield page
        assert problems == []


@contextmanager
def slow_server(model, folder, *flags):
    """A server, its page, a function that sets the length of its steps, and threads for its clients."""
    (order := folder / "seconds").write_text("0")
    command = [sys.executable, "-m", "tests.metrics.slow_worker", order, "serve", model, "--device", "cpu"]
    command += ["--port", port := free_port(), "--api-key", KEY, "--max-context", "4K", *flags]
    with (
        ThreadPoolExecutor(8) as clients,
        Process(command, port, folder / "log") as server,
        page_of(server) as page,
    ):
        yield server, page, lambda seconds: order.write_text(str(seconds)), clients


def sentence(page):
    return page.locator(".sentence").inner_text()


def values(page, chart, series):
    return [value for _, value in drawn(page).get(chart, {}).get(series, []) if value is not None]


def test_requests_that_arrive_in_a_long_step_are_counted_and_timed_from_then(model, tmp_path):
    """Most first tokens are theirs, from a quick step, so only their wait can make the median long."""
    with slow_server(model, tmp_path) as (server, page, slow_down, clients):
        slow_down(2 * STEP_SECONDS)
        clients.submit(server.complete, random_tokens(40), max_tokens=1)
        page.locator('.worker[data-state="busy"]').wait_for()
        slow_down(0)
        late = [clients.submit(server.complete, [5, token], max_tokens=1) for token in (6, 7, 8)]
        wait_until(lambda: page.locator(".figures b").all_inner_texts()[-2:] == ["1", "3"])
        assert all(reply.result()["usage"]["completion_tokens"] == 1 for reply in late)
        medians = wait_until(lambda: values(page, "Time to first token", "time_to_first_token_p50"))
        assert min(medians) > STEP_SECONDS / 2


def test_long_steps_are_busy_and_their_work_is_drawn_evenly(model, tmp_path):
    with slow_server(model, tmp_path) as (server, page, slow_down, clients):
        slow_down(STEP_SECONDS)
        reply, said = clients.submit(server.complete, random_tokens(40), max_tokens=4), set()
        page.locator('.worker[data-state="busy"]').wait_for()
        while not reply.done():
            said.add((page.locator(".state").inner_text(), sentence(page)))
            time.sleep(0.2)
        reply.result()
        assert {state for state, _ in said} == {"busy"} and all("Compute is the limit" in s for _, s in said)
        page.locator('.worker[data-state="idle"]').wait_for()
        for series, tokens in (("prefill_tokens", 40), ("generated_tokens", 1)):
            rates = values(page, "Tokens per second", series)
            assert sum(rate > 0 for rate in rates) > STEP_SECONDS
            assert sorted(rates)[-3 if tokens > 1 else -10] == pytest.approx(tokens / STEP_SECONDS, rel=0.3)


@pytest.mark.parametrize(
    ("flags", "tokens", "words"),
    [(("--gpu-gib", 0.001), 4000, "The GPU pool is full"), (("--max-requests", 1), 400, "All request slots")],
)
def test_what_stops_admission_is_named(model, tmp_path, flags, tokens, words):
    with slow_server(model, tmp_path, *flags) as (server, page, slow_down, clients):
        slow_down(0.2)
        clients.submit(server.complete, random_tokens(20), max_tokens=tokens, n=16)
        wait_until(lambda: "waiting." in sentence(page))
        assert words in sentence(page)


def test_alarms_stay_until_they_are_dismissed_and_return_with_their_fault(model, tmp_path):
    flags = ("--device", "cpu", "--offload", "always", "--verify-rows", 1, "--chunk-mib", 1)
    with (
        Server(model, tmp_path, *flags) as prefill,
        Server(model, tmp_path, *flags) as server,
        page_of(server) as page,
    ):
        alarms, prompt = page.locator(".alarm"), random_tokens(300)
        ticket = exported(prefill.ready(), prompt)
        server.complete(prompt, **ticket)
        assert "kv_transfer_error" in server.complete(prompt, **ticket)  # It is spent.
        with server.skipping_fetches():
            assert (
                server.request("/v1/completions", {"prompt": random_tokens(90, 1), "ignore_eos": True})[0]
                == 500
            )
        wait_until(lambda: alarms.count() == 2 and "no requests" in sentence(page))
        page.reload()
        wait_until(lambda: alarms.count() == 2)
        assert page.locator(".state").inner_text() == "alarm"
        for words in ("wrong rows", "transfer failed"):
            alarms.filter(has_text=words).get_by_role("button", name="Dismiss").click()
        page.reload()
        page.locator('.worker[data-state="idle"]').wait_for()
        assert alarms.count() == 0
        server.complete(prompt, **ticket)
        alarms.filter(has_text="2 in all").wait_for()
