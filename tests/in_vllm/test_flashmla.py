"""The CUDA layer's own decode and prefill methods, on a CPU, with and without offload.

FlashMLA's two kernels are replaced by sums of the rows that they are pointed at.
"""

from types import SimpleNamespace

import pytest
import torch
from vllm import forward_context
from vllm.models.deepseek_v4.nvidia import flashmla
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4FlashMLAMetadata
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWAMetadata

from hisparse import ConfigError
from hisparse.kernels.backend import TORCH
from hisparse.kernels.rows.store import RowStore
from hisparse_vllm.attention import attach, mixin_for
from hisparse_vllm.layer import Shared
from tests.in_vllm.engines import cpu_only
from tests.offload.host_engine import HostEngine, read
from tests.support import REAL_ROWS, ints, small_layout

CPU = torch.device("cpu")
LAYOUT = small_layout(kv_format="fp8", **REAL_ROWS)
PAGES, WINDOW = 2, 4


def as_values(packed):
    return packed[..., 72:].float()  # 512 bytes, the scales among them.


def decode_kernel(*, extra_k_cache, extra_indices_in_kvcache, out, **unused):
    slots, identity = extra_indices_in_kvcache[:, 0], torch.arange(len(extra_k_cache))[None]
    rows = read(extra_k_cache.squeeze(2), identity, torch.zeros(len(slots)), slots)
    out[:, 0, 0] = as_values(rows).sum(1)
    return out, None


def prefill_kernel(*, kv, indices, topk_length, out, **unused):
    used = (torch.arange(indices.shape[2]) < topk_length[:, None]) & (indices[:, 0] >= 0)
    out[:, 0] = (kv[indices[:, 0] * used, 0].float() * used[..., None]).sum(1)


def gather_kernel(out, cache, seq_lens, gather_lens, block_table, block_size, offset):
    for request, length in enumerate(seq_lens.tolist()):
        rows = torch.arange(0 if gather_lens is None else length - gather_lens[request], length)[None]
        found = read(cache, block_table, torch.tensor([request]), rows)[0]
        out[request, offset : offset + len(found)] = as_values(found)


def bare_layer(kind=flashmla.DeepseekV4FlashMLAAttention):
    layer = kind.__new__(kind)
    torch.nn.Module.__init__(layer)
    window = SimpleNamespace(prefix="window", kv_cache=torch.zeros((1, 64, 584), dtype=torch.uint8))
    vars(layer).update(prefix="rows", compress_ratio=4, window_size=WINDOW, max_image_tokens=0, scale=1)
    vars(layer).update(attn_sink=None, max_num_batched_tokens=64, swa_cache_layer=window, kv_cache=None)
    layer.indexer = SimpleNamespace(k_cache=SimpleNamespace(prefix="keys"))
    layer.compressor = SimpleNamespace(forward=None, k_cache_prefix="rows")
    return layer


def metadata_of(batch, decodes, table):
    starts, lengths = batch.first_token, batch.end
    counts, tokens, requests = starts.diff()[decodes:], int(starts[-1]), len(lengths)
    window = DeepseekSparseSWAMetadata(
        torch.zeros((requests, 8), dtype=torch.int32),
        None,
        64,
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        is_valid_token=torch.ones(tokens, dtype=torch.bool),
        token_to_req_indices=batch.request_of_token,
        num_decodes=decodes,
        num_prefills=requests - decodes,
        num_decode_tokens=int(starts[decodes]),
        num_prefill_tokens=int(counts.sum()),
        prefill_seq_lens=lengths[decodes:],
        prefill_seq_lens_cpu=lengths[decodes:],
        prefill_gather_lens=counts + WINDOW - 1,
        prefill_query_lens_cpu=counts,
        prefill_window_size=WINDOW,
        prefill_max_model_len=256 * PAGES,
        prefill_max_num_batched_tokens=64,
        tile_sched_c4a=object(),
    )
    rows = DeepseekV4FlashMLAMetadata(requests, 0, 0, tokens, starts, None, table, None, 256, 8)
    return {"window": window, "rows": rows}


@cpu_only
def test_a_mixed_batch_reads_the_rows_that_the_stock_layer_reads(monkeypatch):
    workspace = SimpleNamespace(get_simultaneous=lambda *all: [torch.zeros(s, dtype=t) for s, t in all])
    context = SimpleNamespace()
    monkeypatch.setattr(forward_context, "_forward_context", context)
    monkeypatch.setattr(flashmla, "current_workspace_manager", lambda: workspace)
    monkeypatch.setattr(flashmla, "flash_mla_with_kvcache", decode_kernel)
    monkeypatch.setattr(flashmla, "flash_mla_sparse_fwd", prefill_kernel)
    monkeypatch.setattr(flashmla, "dequantize_and_gather_k_cache", gather_kernel)
    driver = HostEngine(LAYOUT, CPU, TORCH, tokens=256 * PAGES, requests=5)
    for name, count in zip("abcde", (299, 102, 300, 50, 90), strict=True):
        driver.compress(driver.rows, 1, driver.begin({name: count}, 0)[0][0])
        driver.rows.end()
    # The stock layer takes the three prefills as one chunk, but they need two runs of staging.
    new, tokens = driver.begin({"a": 1, "b": 1, "c": 5, "d": 7, "e": 3}, decodes=2)
    driver.compress(driver.rows, 1, new[0])
    plain = RowStore.empty(LAYOUT.row_format, 5 * PAGES * 64, 64, CPU)
    plain.write(torch.arange(plain.rows), torch.cat([driver.written[name][0] for name in "abcde"])[:, None])
    stock, offloaded, outputs = bare_layer(), bare_layer(), []
    stock.kv_cache = plain.flashmla_view().squeeze(2)
    stock.topk_indices_buffer = offloaded.topk_indices_buffer = driver.select(tokens)[0]
    attach(dict.fromkeys(LAYOUT.groups, bare_layer()) | {1: offloaded}, Shared(driver.rows, None, None))
    for layer in (stock, offloaded):
        context.attn_metadata = metadata_of(driver.lengths, 2, ints(range(5 * PAGES), CPU).view(5, PAGES))
        outputs.append(torch.zeros(len(tokens), 1, 512))
        layer.forward_mqa(torch.zeros_like(outputs[-1]), None, torch.zeros(len(tokens)), outputs[-1])
    assert torch.equal(
        outputs[0][:, 0], as_values(driver.expected(0, tokens, stock.topk_indices_buffer)).sum(1)
    )
    assert torch.equal(*outputs)


def test_any_other_attention_class_is_refused():
    other = type("DeepseekV4FlashInferSM120Attention", (flashmla.DeepseekV4FlashMLAAttention,), {})
    with pytest.raises(ConfigError, match="back end of DeepseekV4FlashInferSM120Attention"):
        mixin_for(bare_layer(other))
