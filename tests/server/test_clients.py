"""No client can hurt the others, and each is counted from its arrival."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from hisparse import Engine, EngineSettings
from hisparse.server import connections
from hisparse.server.styles import CompletionStyle
from tests.engines import without_layers
from tests.server.clients import HEAD, answer, assert_closed, connect, in_a_long_step, metric, post
from tests.servers import COMPLETIONS, serving, token_ids
from tests.support import wait_until

HALF_A_BODY = HEAD + b'Content-Length: 99\r\n\r\n{"prompt"'
FLOOD = {"prompt": [5], "n": 128, "ignore_eos": True, "stream": True}
# Each event repeats the name, so that a short stream fills the sockets' buffers.
WORDY = {"max_queue": 128, "model_names": ("x" * 4096,)}


@pytest.fixture
def engine(folder):
    with Engine(folder, EngineSettings(max_context=1 << 15, max_requests=4, device="cpu")) as engine:
        yield without_layers(engine)


def test_a_stream_that_is_not_read_gives_its_places_back_and_is_whole_later(engine):
    with serving(engine, **WORDY) as server, post(server, FLOOD | {"max_tokens": 2}) as unread:
        wait_until(lambda: metric(server, "generated_tokens_total") == 256)
        wait_until(
            lambda: server.request(COMPLETIONS, {"prompt": [5], "n": 128, "max_tokens": 1})[0] == 200, 10
        )
        status, stream = answer(unread)
    assert status == 200 and stream.count(b'"finish_reason":"length"') == 128


def test_an_endless_stream_that_is_not_read_is_ended(engine, monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.2)
    with serving(engine, **WORDY) as server, post(server, FLOOD | {"max_tokens": 30000}) as unread:
        wait_until(lambda: metric(server, "generated_tokens_total"))
        wait_until(lambda: server.request(COMPLETIONS, {"prompt": [5], "max_tokens": 1})[0] == 200, 20)
        assert_closed(unread)


def test_idle_connections_make_way_for_requests(engine):
    with serving(engine, max_connections=8) as server, ExitStack() as stack:
        running = stack.enter_context(post(server, {"prompt": [5], "max_tokens": 30000, "ignore_eos": True}))
        wait_until(lambda: server.status()["running"])
        idle = [stack.enter_context(connect(server, data)) for data in (b"", HEAD, HALF_A_BODY) * 20]
        assert len(token_ids(server.complete([5]))) == 8 and len(server.http.connections.open) <= 8
        for connection in idle[:30]:
            assert_closed(connection)
        assert server.status()["running"] == 1
        server.http.should_exit = True
        assert answer(running)[0] == 503


def test_a_server_whose_connections_are_all_busy_says_so(engine):
    with serving(engine, max_connections=1) as server:
        with in_a_long_step(server):
            status, reply = server.request(COMPLETIONS, {"prompt": [5]})
        assert (status, reply["error"]["code"]) == (503, "too_many_connections")
        wait_until(lambda: server.request("/health")[0] == 200)


def test_headers_have_a_deadline_that_neither_a_trickle_nor_an_earlier_request_moves(engine, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.3)
    health = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"
    with serving(engine) as server, connect(server, health) as kept, connect(server) as silent:
        assert answer(kept)[0] == 200
        assert_closed(silent)
        kept.sendall(health)  # It is older than the deadline, but was only being kept alive.
        assert answer(kept)[0] == 200
        with pytest.raises(ConnectionError):
            for piece in (HEAD + b"A: ", *[b"a"] * 2000):
                kept.sendall(piece), time.sleep(0.01)


def test_an_echo_is_decoded_once_and_away_from_the_event_loop(engine, monkeypatch):
    decode, threads, prompt = engine.vocabulary.decode, [], [70] * 100

    def noting(tokens, *options, **more):
        if len(tokens) == len(prompt):
            threads.append(threading.current_thread().name)
        return decode(tokens, *options, **more)

    monkeypatch.setattr(engine.vocabulary, "decode", noting)
    with serving(engine) as server:
        choices = server.complete(prompt, n=128, echo=True, max_tokens=1)["choices"]
    assert [(c["index"], c["text"][:100]) for c in choices] == [(n, decode(prompt)) for n in range(128)]
    assert threads == ["AnyIO worker thread"]


def test_a_long_event_is_shaped_away_from_the_event_loop(engine, monkeypatch):
    shape, threads = CompletionStyle.choice, {}

    def noting(style, asked, prompt, piece):
        threads[len(piece.token_ids)] = threading.current_thread().name
        return shape(style, asked, prompt, piece)

    monkeypatch.setattr(CompletionStyle, "choice", noting)
    body = {"prompt": [5], "max_tokens": 200, "ignore_eos": True, "logprobs": 20, "stream_interval": 200}
    with serving(engine) as server:
        events = server.events(COMPLETIONS, body)
    assert sum(len(event["choices"][0]["logprobs"]["tokens"]) for event in events) == 200
    assert threads[max(threads)] == "AnyIO worker thread"


def test_a_shutdown_answers_every_request_with_a_503_in_the_apis_form(engine):
    with (
        serving(engine) as server,
        in_a_long_step(server) as running,
        post(server, {"prompt": [5]}) as arriving,
        connect(server, HALF_A_BODY) as half_sent,
    ):
        wait_until(lambda: metric(server, "requests_waiting"))
        server.http.should_exit = True
        for status, body in map(answer, (half_sent, arriving, running)):
            assert (status, json.loads(body)["error"]["message"]) == (503, "the server is shutting down")


def test_requests_that_arrive_during_a_step_are_counted_and_timed_from_then(engine):
    with serving(engine) as server, ThreadPoolExecutor(1) as pool:
        with in_a_long_step(server):
            reply = pool.submit(server.complete, [6], n=5)
            wait_until(lambda: metric(server, "requests_waiting") == 5, 10)
            counted = time.perf_counter()
            time.sleep(0.3)
            waited = time.perf_counter() - counted
        reply.result()
        assert metric(server, "requests_waiting") == 0
        assert metric(server, "time_to_first_token_seconds_sum") >= 5 * waited


def test_the_root_leads_to_the_dashboard(engine):
    with serving(engine, api_key="secret") as server:
        status, page = server.request("/", key=None)
        assert (status, page) == server.request("/dashboard", key=None) and status == 200
