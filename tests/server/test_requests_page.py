"""What operators and routers see of a real server's requests."""

import sys

import pytest

from hisparse import Engine, EngineSettings
from hisparse.metrics.dashboard.remote import Remote
from hisparse.metrics.dashboard.watch import Watch
from tests.engines import without_layers
from tests.metrics.test_dashboard import DECODING, exposition, worker
from tests.ports import free_port
from tests.programs import browse, rows
from tests.server.clients import in_a_long_step, metric, post
from tests.servers import KEY, Process, serving
from tests.support import random_tokens, wait_until

HOST_BYTES = 1 << 18
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture
def engine(folder):
    sizes = {"max_requests": 2, "gpu_bytes": 1 << 28, "host_bytes": HOST_BYTES}
    with Engine(folder, EngineSettings(**sizes, max_context=2048, offload="always", device="cpu")) as engine:
        yield without_layers(engine)


def test_routers_read_vllms_gauges_and_the_dashboard_counts_each_request_once(engine):
    def gauges():
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return [metric(server, name, "vllm:") for name in names]

    with serving(engine) as server:
        server.complete(random_tokens(300), max_tokens=1)  # An unused prefix holds nothing.
        assert gauges() == [0, 0, 0] and metric(server, "prefix_query_tokens_total") == 300
        with in_a_long_step(server, prompt=[5] * 2047), post(server, {"prompt": [6], "n": 3}):
            wait_until(lambda: gauges()[:2] == [1, 3], 10)
            assert gauges()[2] == 8 * engine.cache.layout.host_page_bytes / HOST_BYTES
            watch = Watch("a", Remote(server.url))
            watch.poll(), watch.poll()
            ((card, _),) = watch.cards()
    assert (card.values["running"], card.values["waiting"], card.about) == (1, 3, "both · CPU")


def test_the_page_explains_running_and_recent_requests(engine):
    with serving(engine) as server, browse(f"{server.url}/dashboard") as (page, problems):
        prompt = random_tokens(300)
        for name in ("first", HOSTILE):
            server.complete(prompt, request_id=name, max_tokens=3)
        with in_a_long_step(server), post(server, {"prompt": [6], "request_id": "late"}):
            wait_until(lambda: len(rows(page)) == 4 and rows(page)[1]["queue"].endswith(" s"))
            running, waiting, last, first = rows(page)
            assert page.locator("#requests h3").inner_text().startswith("Requests: 2 unfinished")
            assert [row["state"] for row in rows(page)] == ["prefill", "queue", "length", "length"]
            assert (
                waiting["total"] == waiting["queue"] and waiting["prefill"] == running["decode"] == "\u2013"
            )
            assert (last["request"], first["reused"]) == (f"cmpl-{HOSTILE}", "0")
            assert [last[name] for name in ("prompt", "reused", "generated")] == ["300", "256", "3"]
            page.get_by_label("Find an id").fill("late")
            assert [row["request"] for row in rows(page)] == ["cmpl-late"]
            assert page.locator("td.longest").evaluate("cell => cell.cellIndex") == [*waiting].index("queue")
        page.set_viewport_size({"width": 360, "height": 700})
        wait_until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 360, 10)
        assert problems == []


@pytest.mark.long
def test_a_page_of_several_workers_lists_the_chosen_ones_requests(engine, tmp_path):
    with serving(engine, api_key=KEY) as server, worker(lambda _: (200, exposition(DECODING, 1))) as listless:
        reply, port = server.complete([5]), free_port()
        command = [sys.executable, "-m", "hisparse", "dashboard", server.url, listless, "--port", port]
        with Process([*command, "--api-key", KEY], port, tmp_path / "log") as dashboard:
            wait_until(lambda: "/dashboard" in dashboard.log.read_text(), 300)
            assert dashboard.request(f"/requests?worker=127.0.0.1:{server.port}", key=None)[0] == 401
            with browse(dashboard.url) as (page, problems):
                page.get_by_label("API key").fill(KEY)
                page.get_by_role("button", name="Show").click()
                wait_until(lambda: [row["request"] for row in rows(page)] == [reply["id"]])
                with page.expect_response(f"**/requests?worker=*{listless.rpartition(':')[2]}") as asked:
                    page.locator(".worker").nth(1).click()
                assert asked.value.json() is None and page.locator("#requests").is_hidden() and not problems
