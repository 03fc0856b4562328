"""Hostile requests to a real server whose memory is capped."""

import asyncio
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.routing import Route

from hisparse.server import intake
from hisparse.server.app import guarded_app
from hisparse.server.completions import Completions
from hisparse.server.settings import ServerSettings
from hisparse.server.styles import CompletionStyle
from hisparse.units import MIB
from tests.hostile.capped import cap_memory
from tests.hostile.fuzzing import changed_bytes, changed_values, examples
from tests.servers import KEY, Server, token_ids

PATH = "/v1/completions"
HEAD = f"POST {PATH} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n".encode()
# It names no peer, so no change to it can make the server contact one.
VALID = {"prompt": [[5, 6], "é"], "model": "toy", "max_tokens": 2, "temperature": 1, "top_p": 0.5, "seed": 1}
VALID |= {"n": 1, "stop": ["x"], "echo": True, "stream": False, "stream_options": {"include_usage": True}}
VALID |= {"priority": 0, "ignore_eos": True, "logit_bias": {"5": 1}, "top_k": 3, "user": "a"}
VALID |= {"min_p": 0.1, "min_tokens": 1, "bad_words": ["b"], "stop_token_ids": [9], "cache_salt": "s"}
VALID |= {"repetition_penalty": 1.5, "frequency_penalty": 1, "stream_interval": 2, "request_id": "r"}
CHAT = {"max_tokens": 2, "logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"thinking": False}}
CHAT |= {"messages": [{"role": "user", "content": [{"type": "text", "text": "é"}], "name": "a"}]}
VALID |= {"kv_transfer_params": {"do_remote_prefill": False, "remote_block_ids": [1], "hisparse_version": 1}}


@pytest.fixture(scope="module")
def server(toy, tmp_path_factory):
    flags = ("--device", "cpu", "--max-context", "64K", "--max-requests", 2)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MALLOC_ARENA_MAX", "RAYON_NUM_THREADS"):  # Threads reserve address space.
            patch.setenv(name, "1")
        server = Server(toy, tmp_path_factory.mktemp("http"), *flags)
    with server:
        before = token_ids(server.ready().complete("a"))
        cap_memory(server.process.pid)
        yield server
        server.assert_idle()
        assert token_ids(server.complete("a")) == before and "Traceback" not in server.log.read_text()


@examples(70)
@given(
    body=changed_values(VALID, kept=["max_tokens", "n"]).map(lambda value: json.dumps(value).encode())
    | changed_bytes(b'{"max_tokens":1,"prompt":[[5],"\\u00e9"],"stop":"x"}')
)
def test_a_damaged_body_is_answered_or_refused(server, body):
    status, reply = server.request(PATH, body)
    assert status in (200, 400, 404), reply
    assert status == 200 or 0 < len(reply["error"]["message"]) < 4100


@examples(30)
@given(body=changed_values(CHAT, kept=["max_tokens"]))
def test_a_damaged_chat_is_answered_or_refused(server, body):
    status, reply = server.request("/v1/chat/completions", json.dumps(body).encode())
    assert status in (200, 400), reply


@examples(80)
@given(
    path=st.sampled_from(
        ["/metrics", "/dashboard/data?worker=%ff", "/dashboard/page.css", "/%ff%00", "/status"]
    ),
    header=st.sampled_from(["Accept", "Authorization", "Range", "Host"]),
    value=st.one_of(
        changed_bytes(b"application/openmetrics-text;version=1.0.0;escaping=dots,text/plain;version=1.0.0"),
        changed_bytes(b"bytes=0-1,5-"),
    ),
)
def test_a_damaged_header_is_answered_or_refused(server, path, header, value):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        headers = {"Authorization": f"Bearer {KEY}", header: value.translate(None, b"\r\n")}
        connection.request("GET", path, headers=headers)
        assert connection.getresponse().status < 500


@pytest.mark.parametrize(
    ("start", "piece", "count", "end", "cause"),
    [
        (b'{"a":[', b"[],", 5 * MIB, b"1]}", "brackets"),
        (b'{"prompt":[', b'"ab",', MIB, b"1]}", "choices"),
        (b'{"prompt":"', b"a b ", MIB // 2, b'"}', "context of 65,536"),
        (b'{"prompt":"', "😀".encode(), 2 * MIB, b'"}', "context of 65,536"),
        (b'{"prompt":[1],"seed":', b"9", 8 * MIB, b"}", "not a completion request"),
    ],
    ids=["empty lists", "many prompts", "long text", "wide text", "long number"],
)
def test_bodies_that_would_grow_a_hundredfold_are_refused_several_at_once(
    server, start, piece, count, end, cause
):
    with ThreadPoolExecutor(4) as clients:
        for status, reply in clients.map(server.request, [PATH] * 4, [start + piece * count + end] * 4):
            assert status == 400 and cause in reply["error"]["message"]


def test_endless_headers_end_the_connection(server):
    with (
        socket.create_connection(("127.0.0.1", server.port), 120) as connection,
        pytest.raises(ConnectionError),
    ):
        connection.sendall(HEAD + b"A: ")
        for _ in range(1024):
            connection.sendall(b"a" * MIB)


def post_slowly(clients, limit, *whole):
    """The statuses of requests that send `limit` bytes and stall, of `whole` bodies, and of a later one."""

    async def body():
        yield b" " * limit
        await asyncio.Event().wait()

    async def post():
        settings = ServerSettings(model_names=("toy",), max_body_bytes=limit)
        endpoint = Completions(None, settings, intake.Intake(settings), CompletionStyle)
        app = guarded_app([Route(PATH, endpoint, methods=["POST"])], None)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as client:
            bodies = [*(body() for _ in range(clients)), *whole]
            replies = await asyncio.gather(*(client.post(PATH, content=content) for content in bodies))
            return [reply.status_code for reply in (*replies, await client.post(PATH, content=b"{"))]

    return asyncio.run(post())


def test_bodies_that_stall_share_a_budget_until_they_time_out(monkeypatch):
    monkeypatch.setattr(intake, "BODY_SECONDS", 0.2)
    *stalled, later = post_slowly(70, 100)
    assert sorted(stalled) == [408] * 64 + [429] * 6 and later == 400


def test_a_small_body_takes_the_place_of_a_large_one_that_stalls(monkeypatch):
    monkeypatch.setattr(intake, "BODY_SECONDS", 0.2)
    *stalled, small, _ = post_slowly(64, 100, b"{")
    assert sorted(stalled) == [408] * 63 + [429] and small == 400  # It has been parsed.
