"""Requests that cross from a prefill to a decode server, and tickets that the decoder refuses."""

from contextlib import ExitStack

import pytest

from hisparse import Engine, EngineSettings, TransferSettings
from tests.engines import EXACT, LAYOUT, without_layers
from tests.server.clients import answer, in_a_long_step, metric, post
from tests.servers import CHAT, COMPLETIONS, EXPORT, cached_tokens, exported, serving, token_ids
from tests.support import wait_until


def start(stack, folder, role, server=(), **changes):
    transfer = TransferSettings(chunk_bytes=1 << 16, path="staged")
    settings = EngineSettings(**EXACT | changes, role=role, device="cpu", transfer=transfer)
    return stack.enter_context(serving(stack.enter_context(Engine(folder, settings)), **dict(server)))


@pytest.fixture(scope="module")
def pair(folder):
    with ExitStack() as stack:
        yield start(stack, folder, "prefill"), start(stack, folder, "decode", {"max_queue": 2})


def assert_refused_and_freed(prefill, decode, status, fields, path=COMPLETIONS):
    body = {"prompt": [5, 6]} | exported(prefill, [5, 6])
    assert prefill.status()["exports"]["pending"] == 1
    assert decode.request(path, body | fields)[0] == status
    wait_until(lambda: not prefill.status()["exports"]["pending"], 20)  # A lease lasts 120 s.


@pytest.mark.parametrize("min_tokens", [0, 4])
def test_a_chat_with_every_option_is_the_same_across_workers(pair, local, min_tokens):
    """The prefill worker is asked for a `min_tokens` of 1 in both cases, as by vllm-router."""
    prefill, decode = pair
    fields = {"temperature": 1, "seed": 2, "top_k": 50, "min_p": 0.01, "repetition_penalty": 1.3}
    fields |= {"logit_bias": {1: 30, 9: 2}, "bad_words": ["ab"], "presence_penalty": 1, "cache_salt": "s"}
    fields |= {"logprobs": True, "top_logprobs": 2}
    params = prefill.chat("Hi", **fields, **EXPORT, min_tokens=1)["kv_transfer_params"]
    split = decode.chat("Hi", **fields, min_tokens=min_tokens, kv_transfer_params=params)
    whole = local.chat("Hi", **fields, min_tokens=min_tokens)
    assert split["choices"] == whole["choices"] and token_ids(whole).index(1) == min_tokens
    assert cached_tokens(split) == split["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("status", "fields"),
    [
        (400, {"suffix": "not implemented"}),
        (400, {"temperature": "of the wrong type"}),
        (400, {"prompt": None}),
        (400, {"prompt": [999]}),
        (400, {"top_p": 2}),
        (400, {"n": 3}),
        (400, {"prompt": ["a"] * 129}),
        (400, {"max_tokens": 2000}),
        (400, {"more": [[]] * (1 << 20)}),
        (404, {"model": "other"}),
    ],
    ids=[
        "field",
        "type",
        "missing",
        "token",
        "value",
        "queue",
        "choices",
        "context",
        "brackets",
        "model",
    ],
)
def test_a_refused_request_frees_its_lease_at_once(pair, status, fields):
    assert_refused_and_freed(*pair, status, fields)


def test_so_does_a_refused_chat_and_a_full_queue(pair):
    prefill, decode = pair
    assert_refused_and_freed(prefill, decode, 400, {"messages": []}, CHAT)
    params = exported(prefill, [5, 6])
    with in_a_long_step(decode):
        assert decode.request(COMPLETIONS, {"prompt": [5, 6], "n": 2} | params)[0] == 429
        wait_until(lambda: not prefill.status()["exports"]["pending"], 20)  # Before the step has ended.


@pytest.mark.parametrize("role", ["both", "prefill"])
def test_so_does_a_worker_that_has_never_imported_for_its_pool_or_its_role(pair, folder, role, monkeypatch):
    with ExitStack() as stack:
        other = start(stack, folder, role, offload="always", host_bytes=2 * LAYOUT.host_page_bytes)
        monkeypatch.setattr("hisparse.transport.importer.Agent", None)  # It starts no NIXL for that.
        assert_refused_and_freed(pair[0], other, 400, {"max_tokens": 1000} if role == "both" else {})


def test_so_does_a_worker_whose_engine_has_failed(pair, folder):
    with ExitStack() as stack:
        decode = start(stack, folder, "decode")
        decode.engine._imports.advance = None
        wait_until(lambda: decode.request("/health")[0] == 503)
        assert_refused_and_freed(pair[0], decode, 503, {})


def test_so_does_a_worker_that_shuts_down_before_it_has_imported(pair, folder):
    with ExitStack() as stack:
        decode = start(stack, folder, "decode")
        without_layers(decode.engine)
        body = {"prompt": [5, 6]} | exported(pair[0], [5, 6])
        with in_a_long_step(decode), post(decode, body) as waiting:
            wait_until(lambda: metric(decode, "requests_waiting"))
            decode.http.should_exit = True
            assert answer(waiting)[0] == 503
    wait_until(lambda: not pair[0].status()["exports"]["pending"], 20)
