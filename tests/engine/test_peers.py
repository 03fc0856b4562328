"""Whole engines over real NIXL, with a peer that freezes, leases that run out, and configs that are alike."""

import json
import socket
import time

import pytest
import torch

from hisparse.cache import shipping
from hisparse.engine.identity import model_identity
from hisparse.engine.source import ModelSource
from hisparse.layout.builder import build_layout
from hisparse.layout.config import normalise
from hisparse.models.deepseek_v4.config import AttentionConfig, BodyConfig
from hisparse.transport.wire import Ticket, differences
from tests.engines import EXACT, assert_settled, prefill, tokens
from tests.support import random_tokens, wait_until
from tests.transport.remote import Prefill, Remote

NO_REUSE = EXACT | {"prefix_interval": 0}


@pytest.mark.parametrize(("count", "room"), [(4, 3), pytest.param(70, 100, marks=pytest.mark.long)])
def test_a_frozen_peer_with_a_long_queue_keeps_neither_a_healthy_ones_import_nor_a_plain_request(
    engine, folder, count, room
):
    """Its imports fill the host pool, or take every pull. No timeout helps, and nothing is recomputed."""
    healthy, prompts = engine("prefill", **NO_REUSE), [random_tokens(3, seed) for seed in range(count + 2)]
    pages = room * (shipping.blank_pages(healthy.cache, 3) + 1)
    options = {
        "host_bytes": pages * healthy.cache.layout.host_page_bytes,
        "transfer": {"timeout_seconds": 600},
    }
    decoder = engine("decode", **NO_REUSE | options)
    *stuck, own, plain = prompts
    peer = Remote(Prefill, model=folder, settings=healthy.settings)
    try:
        tickets, ticket = peer.export(stuck, tokens(2)), prefill(healthy, own, tokens(2))
        peer.freeze()
        results = [decoder.submit(p, tokens(2), ticket=t) for p, t in zip(stuck, tickets, strict=True)]
        results += [decoder.submit(own, tokens(2), ticket=ticket), decoder.submit(plain, tokens(2))]
        wait_until(lambda: [decoder.step(), all(result.finish_reason for result in results[-2:])][1], 30)
        assert decoder.status().importing == len(stuck)
        peer.thaw()
        wait_until(lambda: not (decoder.step() or decoder.unfinished))
    finally:
        peer.kill()
    expected = engine(offload="never", **NO_REUSE).generate([*stuck, own, plain], tokens(2))
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
    assert not any(result.transfer_error for result in results) and decoder.status().imports.failures == {}
    assert_settled(healthy, decoder)


def test_the_imports_of_a_peer_that_stays_frozen_are_computed_here_after_one_timeout(engine):
    """A socket that is never read stands for it."""
    decoder, prompts = engine("decode", transfer={"timeout_seconds": 1}, **NO_REUSE), [[3, 4], [5, 6]]
    with socket.create_server(("127.0.0.1", 0)) as peer:
        ticket = Ticket(*peer.getsockname(), "worker", "lease")
        results = [decoder.submit(prompt, tokens(2), ticket=ticket) for prompt in prompts]
        wait_until(lambda: not (decoder.step() or decoder.unfinished))
    assert {result.transfer_error for result in results} == {"1 s passed while waiting for the peer"}
    assert [r.token_ids for r in results] == [r.token_ids for r in decoder.generate(prompts, tokens(2))]
    assert decoder.status().imports.failures == {"timeout": 2}
    assert_settled(decoder)


def test_a_lease_is_renewed_while_its_request_waits_for_memory(engine):
    first, prompt = engine("prefill", transfer={"lease_seconds": 1}, **NO_REUSE), random_tokens(700)
    pages = shipping.blank_pages(first.cache, 700) + 1
    second = engine("decode", host_bytes=pages * first.cache.layout.host_page_bytes, **NO_REUSE)
    earlier = second.submit([5, 6], tokens(100))
    second.step()
    result = second.submit(prompt, tokens(2), ticket=prefill(first, prompt, tokens(2)))
    second.step()
    prefill(first, [7, 8], tokens(2))  # A later lease, which nobody renews.
    wait_until(lambda: [first.step(), first.status().exports.failures][1])
    time.sleep(0.5)
    assert second.status().importing == 1
    second.abort(earlier.id)
    wait_until(lambda: not (second.step() or second.unfinished))
    assert (result.cached_tokens, result.transfer_error) == (700, None)
    assert result.token_ids == first.generate([prompt], tokens(2))[0].token_ids
    assert_settled(first, second)


def test_a_number_is_the_same_whether_it_is_whole_has_a_point_or_is_left_to_its_default(folder):
    source = ModelSource.open(folder)

    def identity(values):
        config = normalise("model", values)
        return model_identity(source._replace(config=config), build_layout(config), torch.float32)

    def respelled(value):
        if isinstance(value, dict):
            return {key: respelled(own) for key, own in value.items()}
        if isinstance(value, list):
            return [*map(respelled, value)]
        return float(value) if type(value) is int else value

    saved = json.loads((folder / "config.json").read_text())
    defaults = ("rope_theta", "compress_rope_theta", "swiglu_limit")
    short = {key: value for key, value in saved.items() if key not in defaults}
    config = normalise("model", short)
    spelled_out = short | {key: getattr(AttentionConfig.of(config), key) for key in defaults[:2]}
    spelled_out["swiglu_limit"] = BodyConfig.of(config).swiglu_limit
    spelled_out["rope_scaling"] = short["rope_scaling"] | {
        "beta_fast": 32,
        "beta_slow": 1,
        "attention_factor": 1,
    }
    for values in (spelled_out, respelled(spelled_out), respelled(short)):
        assert differences(identity(short), identity(values)) == ""
    for change in ({"rope_theta": 10000.5}, {"rope_scaling": short["rope_scaling"] | {"beta_fast": 32.01}}):
        assert differences(identity(short), identity(short | change)).startswith(f"{min(change)} is")
