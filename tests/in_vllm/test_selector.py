"""Hopper's scan in parts, on a CPU. DeepGEMM's scan and vLLM's top-k are replaced by plain torch."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from vllm import forward_context

from hisparse.kernels.backend import TORCH
from hisparse_vllm import selector
from tests.offload.host_engine import HostEngine, read_slots
from tests.support import REAL_ROWS, small_layout

LAYOUT = small_layout(kv_format="fp8", **REAL_ROWS)
REQUESTS, ROWS, K = 100, 64, LAYOUT.top_k


def scan(probes, cache, weights, lengths, table, schedule, width):
    """Each request has one page of keys. A schedule is the lengths that it was made for."""
    assert torch.equal(schedule, lengths) and probes[0].shape[:2] == lengths.shape
    scores = torch.einsum("bqd,brd->bqr", probes[0], cache[table[:, 0], :, 0])
    return scores.flatten(0, 1) * weights


def top_k(chosen_for, scores, lengths, queries, out, k, longest):
    assert chosen_for == ("auto", k, len(scores)) and queries == lengths.shape[1]
    out.copy_(scores.masked_fill(torch.arange(ROWS) >= lengths.view(-1, 1), -torch.inf).topk(k).indices)


@pytest.mark.parametrize(
    ("asked", "k", "tokens", "kernel"),
    [
        ("auto", 512, 33, "persistent"),
        ("auto", 512, 32, "auto"),
        ("auto", 256, 48, "auto"),
        ("per_row", 512, 48, "per_row"),
    ],
)
def test_the_top_k_kernel_is_ours_to_choose_only_if_the_user_has_not(asked, k, tokens, kernel):
    assert selector.top_k_for(asked, k, tokens) == kernel


@pytest.mark.parametrize(("queries", "together"), [(1, 1), (2, 2), (3, 1)])
def test_each_token_gets_the_rows_of_its_own_scores(monkeypatch, queries, together):
    engine = HostEngine(LAYOUT, torch.device("cpu"), TORCH, 256, REQUESTS, queries, blocks=400)
    for first in range(0, REQUESTS, 4):
        new, _ = engine.begin({name: 60 + name // 2 for name in range(first, first + 4)}, 0)
        engine.compress(engine.rows, 1, new[0])
        engine.rows.end()
    new, tokens = engine.begin(dict.fromkeys(range(REQUESTS), queries), REQUESTS)
    engine.compress(engine.rows, 1, new[0])
    (owners, positions), count = torch.tensor(tokens).T, len(tokens)
    keys, q, weights = torch.randn(REQUESTS, ROWS, 8), torch.randn(count, 8), torch.randn(count, 1)
    lengths, table = ((positions + 1) // 4).view(-1, together), owners[::together, None]
    decode = SimpleNamespace(seq_lens=lengths, block_table=table, decode_lens=lengths[:, 0])
    metadata = {"keys": SimpleNamespace(decode=decode, num_prefills=0, max_seq_len=256)}
    cache, buffer = SimpleNamespace(prefix="keys", kv_cache=keys), torch.zeros(count, K, dtype=torch.int32)
    op = SimpleNamespace(k_cache=cache, topk_indices_buffer=buffer, topk_tokens=K, topk_backend="auto")
    op.logits_dtype, op.max_model_len = torch.float32, ROWS
    kernels = SimpleNamespace(get_num_sms=lambda: 132, set_num_sms=int, fp8_fp4_paged_mqa_logits=scan)
    kernels.get_paged_mqa_logits_metadata = lambda lengths, *others: lengths
    monkeypatch.setattr(forward_context, "_forward_context", SimpleNamespace(attn_metadata=metadata))
    monkeypatch.setattr(selector, "deep_gemm", kernels)
    monkeypatch.setattr(selector, "top_k_for", lambda *given: given)
    monkeypatch.setattr(selector, "get_indexer_topk", lambda chosen_for: partial(top_k, chosen_for))
    own = selector.Selector(engine.rows)
    own._on_hopper = True
    layer = SimpleNamespace(index=1, indexer=SimpleNamespace(indexer_op=op, k_cache=cache))
    batch = SimpleNamespace(num_decodes=REQUESTS, num_decode_tokens=count, max_decode_query_len=queries)
    slots = own.start(layer, batch, None, q, None, weights)
    best = [
        (keys[name, : (position + 1) // 4] @ q[token] * weights[token]).topk(K).indices
        for token, (name, position) in enumerate(tokens)
    ]
    found = read_slots(engine.rows.layers[1].pages, slots)
    assert torch.equal(found, engine.expected(0, tokens, torch.stack(best)))
