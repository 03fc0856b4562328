"""One request can be explained: by the route, the log and OpenTelemetry."""

import json
import logging
import re
import sys
import time
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from hisparse import Engine, EngineSettings, TransferSettings
from hisparse.metrics import requests
from hisparse.metrics.requests import Timing
from tests.engines import EXACT, finish, prefill, tokens, without_layers
from tests.server.clients import HEAD, answer, connect, in_a_long_step, post
from tests.servers import COMPLETIONS, exported, serving, token_ids
from tests.support import random_tokens, wait_until

ENDLESS = {"prompt": [5], "max_tokens": 1000, "ignore_eos": True}
COUNTS = ("prompt_tokens", "cached_tokens", "generated_tokens", "fetched_rows", "preemptions")


@pytest.fixture
def make(folder):
    transfer = TransferSettings(chunk_bytes=1 << 16, path="staged")
    with ExitStack() as stack:

        def make(**changes):
            settings = EngineSettings(**EXACT | changes, device="cpu", transfer=transfer)
            return without_layers(stack.enter_context(Engine(folder, settings)))

        yield make


@pytest.fixture
def clock(monkeypatch):
    """Stands still, but for a second in each forward pass of the engines that it is given."""
    state = SimpleNamespace(now=100)
    monkeypatch.setattr(requests, "time", SimpleNamespace(perf_counter=lambda: state.now))

    def drive(engine):
        launch = engine._launch

        def timed(batch):
            state.now += 1
            return launch(batch)

        engine._launch = timed
        return engine

    state.drive = drive
    return state


def spent(timing):
    return {phase: seconds for phase, seconds in timing.seconds().items() if seconds}


def listed(server):
    return server.request("/requests")[1]["requests"]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (1, {"prefill": 2, "preempted": 2, "resume": 1, "decode": 4}),
        (4, {"prefill": 3, "preempted": 2, "resume": 1, "decode": 3}),
    ],
    ids=["in prefill", "in decode"],
)
def test_each_step_of_a_preempted_request_goes_to_its_phase(make, clock, steps, expected):
    engine = clock.drive(make(max_requests=1, max_batch_tokens=8))
    low, behind, urgent = Timing(), Timing(), Timing()
    engine.submit(random_tokens(24), tokens(5), timing=low)
    engine.submit([5], tokens(1), timing=behind)
    for _ in range(steps):
        engine.step()
    engine.submit([6], tokens(2), 1, timing=urgent)
    finish(engine)
    clock.now += 50
    assert spent(low) == expected
    assert spent(behind) == {"queue": 9, "prefill": 1}
    assert spent(urgent) == {"queue": steps, "prefill": 1, "decode": 1}


def test_all_that_is_computed_again_counts_as_resuming(make, clock):
    engine, timing = clock.drive(make(max_batch_tokens=8)), Timing()
    engine.submit(random_tokens(24), tokens(5), timing=timing)
    for _ in range(4):
        engine.step()
    engine._launch, launch = None, engine._launch
    with pytest.raises(TypeError):
        engine.step()
    engine._launch, clock.now = launch, clock.now + 10
    finish(engine)
    assert spent(timing) == {"prefill": 3, "decode": 3, "preempted": 10, "resume": 4}  # 26 tokens, by 8.


def test_an_import_is_timed_whether_or_not_it_succeeds(make, clock):
    engine, peer, prompt = clock.drive(make()), make(), random_tokens(20)
    ticket = prefill(peer, prompt, tokens(3))
    for expected in ({"import": 7, "decode": 2}, {"import": 7, "prefill": 1, "decode": 2}):  # It is spent.
        engine.submit(prompt, tokens(3), ticket=ticket, timing=(timing := Timing()))
        clock.now += 7
        finish(engine)
        assert spent(timing) == expected


def test_the_list_agrees_with_the_reply_and_holds_no_text(folder):
    settings, prompt = EngineSettings(**EXACT, offload="always", device="cpu"), "Confidential " * 20
    with Engine(folder, settings) as engine, serving(engine, api_key="test-key") as server:
        server.complete(prompt, max_tokens=1, cache_salt="Confidential")
        began = time.time()
        reply = server.complete(prompt, max_tokens=3, cache_salt="Confidential")
        ended, (last, first) = time.time(), listed(server)
        assert server.request("/requests", key=None)[0] == 401
    assert (last["id"], last["state"], first["cached_tokens"]) == (reply["id"], "length", 0)
    assert [last[name] for name in COUNTS] == [260, 256, 3, reply["usage"]["fetched_rows"], 0]
    assert last["fetched_rows"] and "Confid" not in json.dumps([first, last])
    assert began <= last["arrived"] <= ended - sum(last["seconds"].values())
    assert {phase for phase, seconds in last["seconds"].items() if seconds} == {"queue", "prefill", "decode"}


def test_requests_are_listed_during_a_step_and_the_list_is_bounded(make):
    with serving(make(max_requests=64)) as server, ExitStack() as stack:
        with in_a_long_step(server):
            many = [
                stack.enter_context(post(server, {"prompt": [6], "n": 100, "max_tokens": 1})) for _ in "abc"
            ]
            wait_until(lambda: server.request("/requests")[1]["unfinished"] == 301)
            earlier, later = listed(server), listed(server)
            assert [report["state"] for report in later] == ["prefill"] + ["queue"] * 255
            assert later[1]["seconds"]["queue"] > earlier[1]["seconds"]["queue"]
        assert [answer(connection)[0] for connection in many] == [200] * 3
        assert Counter(report["state"] for report in listed(server)) == {"length": 256}


def test_every_way_to_end_is_named(make):
    engine, peer = make(), make()
    with serving(engine) as server, serving(peer) as other:

        def latest():
            wait_until(lambda: not server.request("/requests")[1]["unfinished"])
            return listed(server)[0]

        reply = server.complete(
            [5], max_tokens=1000, logit_bias={70: 50}, stop=engine.vocabulary.decode([70])
        )
        assert (latest()["state"], latest()["generated_tokens"]) == ("stop", len(token_ids(reply)))
        for stream in (False, True):
            with in_a_long_step(server):
                with post(server, ENDLESS | {"stream": stream, "request_id": f"left {stream}"}):
                    wait_until(lambda: server.request("/requests")[1]["unfinished"] == 2)
                wait_until(lambda: server.request("/requests")[1]["unfinished"] == 1)
                assert (listed(server)[1]["id"], listed(server)[1]["state"]) == (
                    f"cmpl-left {stream}",
                    "abort",
                )
            latest()
        server.complete([5, 7], **exported(other, [5, 6]))
        assert latest()["transfer_error"] and latest()["seconds"]["import"] > 0
        engine._launch = None
        assert server.request(COMPLETIONS, ENDLESS)[0] == 500 and latest()["state"] == "error"


def test_the_log_and_the_span_have_the_lists_figures(make, monkeypatch, caplog):
    provider, spans, parent = TracerProvider(), InMemorySpanExporter(), f"00-{'a' * 32}-{'b' * 16}-01"
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    caplog.set_level(logging.INFO, "hisparse.server.journal")
    body = json.dumps({"prompt": "Confidential", "max_tokens": 3, "request_id": "a\nb"}).encode()
    headers = f"traceparent: {parent}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    with serving(make()) as server, connect(server, HEAD + headers + body) as connection:
        assert answer(connection)[0] == 200
        (report,) = listed(server)
    figures = {f"{phase}_seconds": seconds for phase, seconds in report["seconds"].items()}
    figures |= {name: report[name] for name in COUNTS}
    (line,), (span,) = caplog.messages, spans.get_finished_spans()
    assert line.startswith(r"Request 'cmpl-a\nb' choice 0 ended: length ") and "Confid" not in line
    assert {k: float(v) for k, v in re.findall(r"(\w+)=(\S+)", line)} == pytest.approx(figures, abs=1e-4)
    about = {"id": "cmpl-a\nb", "choice": 0, "state": "length"}
    assert span.attributes == {f"hisparse.{name}": value for name, value in (about | figures).items()}
    assert (span.context.trace_id, span.parent.span_id) == (int("a" * 32, 16), int("b" * 16, 16))
    assert span.start_time / 1e9 == pytest.approx(report["arrived"], abs=1e-3)
    assert (span.end_time - span.start_time) / 1e9 == pytest.approx(sum(report["seconds"].values()), abs=1e-6)


def test_the_list_needs_neither_the_log_nor_opentelemetry(make, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    caplog.set_level(logging.INFO, "hisparse.server.journal")
    with serving(make(), log_requests=False) as server:
        assert server.complete([5])["id"] == listed(server)[0]["id"] and not caplog.messages
