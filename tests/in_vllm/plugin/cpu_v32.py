"""Runs CUDA vLLM's V3.2 and GLM on a CPU: its layers, back ends and metadata, with stand-ins for the kernels.

These address their caches as the real ones do. Attention is a weighted sum of the rows that it is pointed
at, which depends on their order and, as on a GPU, on the number of tokens in the call.
"""

import functools
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.forward_context import get_forward_context

FLASH_ATTN = "vllm.vllm_flash_attn.flash_attn_interface"


@functools.cache
def enliven():
    from hisparse_vllm_bench.weights import enliven_dummy_weights

    enliven_dummy_weights()


@functools.cache
def install():
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.attention import sparse_mla_attention
    from vllm.models.deepseek_v32 import attention
    from vllm.models.deepseek_v32.nvidia import model, mtp
    from vllm.v1.attention.backends.mla import flashmla_sparse, index_group, sparse_utils
    from vllm.v1.worker.workspace import WorkspaceManager

    enliven()
    sys.modules[FLASH_ATTN] = SimpleNamespace(flash_attn_varlen_func=flash_attention)
    attention.fused_norm_rope, attention.fused_q, attention.sparse_attn_indexer = store, queries, select
    model.fused_embed_norm = lambda tokens, table, **unused: (table[tokens], table[tokens])
    mtp.fused_embed_eh_norm = lambda _, tokens, table, states, *unused: torch.cat([table[tokens], states], 1)
    mtp.fused_eh_norm = lambda _, embedded, states, *unused: torch.cat([embedded, states], 1)
    for module in (sparse_utils, flashmla_sparse, index_group, sparse_mla_attention):
        module.triton_convert_req_index_to_global_index = convert
    index_group.current_stream = mock.Mock
    flashmla_sparse.MIN_HEADS_FOR_BF16_PREFILL = 4
    flashmla_sparse.flash_mla_with_kvcache, flashmla_sparse.flash_mla_sparse_fwd = fp8_decode, sparse_prefill
    workspace = WorkspaceManager(torch.device("cpu"))
    flashmla_sparse.current_workspace_manager = lambda: workspace
    flashmla_sparse.get_mla_metadata = lambda: (None, None)
    flashmla_sparse.num_compute_units = lambda *device: 132
    flashmla_sparse.FlashMLASparseImpl._compute_fp8_decode_padded_heads = staticmethod(lambda heads: heads)
    ops.concat_mla_q = lambda *tensors: None
    ops.cp_gather_and_upconvert_fp8_kv_cache = gather
    torch.accelerator.current_device_index = lambda: 0
    torch.cuda.is_current_stream_capturing = lambda: False
    zeros = torch.zeros
    flashmla_sparse.torch = mock.Mock(
        wraps=torch, int32=torch.int32, uint8=torch.uint8, bfloat16=torch.bfloat16
    )
    flashmla_sparse.torch.zeros = lambda *shape, pin_memory=False, **options: zeros(*shape, **options)


def values(rows):
    """Rows of 656 bytes as bfloat16."""
    latent, scales, rope = rows.split([512, 16, 128], -1)
    scales = scales.contiguous().view(torch.float32).repeat_interleave(128, -1)
    latent = latent.view(torch.float8_e4m3fn).float() * scales
    return torch.cat([latent.bfloat16(), rope.contiguous().view(torch.bfloat16)], -1)


def put(cache, slots, rows):
    cache[slots[slots >= 0] // 64, slots[slots >= 0] % 64] = rows[: len(slots)][slots >= 0]


def store(positions, q, _, __, latent, ___, ____, rope, _____, keys, *others, **options):
    options["kv_c_out"].copy_(latent), options["k_pe_out"].copy_(rope)
    if (cache := options["mla_kv_cache"]) is not None:
        rows = torch.cat([latent, rope], 1)
        if cache.dtype == torch.uint8:
            parts = latent.to(torch.float8_e4m3fn), torch.ones(len(latent), 4), rope.contiguous()
            rows = torch.cat([part.view(torch.uint8) for part in parts], 1)
        put(cache, options["slot_mapping"], rows)
    if (cache := options["indexer_k_cache"]) is not None:
        put(cache[..., :128], options["indexer_slot_mapping"], keys[:, :64].contiguous().view(torch.uint8))
    return q


def queries(positions, rope, _, probes, __, latent, scale, weights, *others, **options):
    turned = None if probes is None else probes * torch.cos(positions[:, None, None] * torch.arange(128))
    return turned, weights, rope


def select(_, name, cache, probes, __, ___, weights, *others, **options):
    """Each token's rows, the latest first."""
    k, selected = others[2], others[6]
    if (metadata := get_forward_context().attn_metadata) is None:
        return
    batch = metadata[name.replace("indexer.k_cache", "attn")]
    starts = batch.query_start_loc.tolist()
    for first, end, length, table in zip(starts, starts[1:], batch.seq_lens, batch.block_table, strict=False):
        keys = cache[table[: (length + 63) // 64], :, :128].flatten(0, 1)[:length].view(torch.bfloat16)
        scores = probes[first:end, 0, :64].double() @ keys.double().T
        later = torch.arange(length) > torch.arange(length - end + first, length)[:, None]
        best = scores.masked_fill_(later, -torch.inf).topk(min(k, length))
        rows = best.indices.masked_fill(best.values.isinf(), -1).sort(descending=True).values
        selected[first:end] = torch.nn.functional.pad(rows, (0, k - rows.shape[1]), value=-1)


def convert(requests, table, rows, BLOCK_STRIDE_ROWS=None, return_valid_counts=False, **options):
    assert len(requests) == len(rows) and options.get("BLOCK_SIZE", 64) == 64
    found = table[requests[:, None], rows.clamp_min(0) // 64] * (BLOCK_STRIDE_ROWS or 64) + rows % 64
    if options.get("HAS_PREFILL_WORKSPACE"):
        prefills = options["prefill_workspace_request_ids"][:, None]
        found = torch.where(prefills < 0, found, options["prefill_workspace_starts"][prefills] + rows)
    found, counts = found.masked_fill(rows < 0, -1), (rows >= 0).sum(1, dtype=torch.int32)
    for name, value in (("out", found), ("valid_counts_out", counts)):
        if options.get(name) is not None:
            options[name].copy_(value)
    return (found, counts) if return_valid_counts else found


def gather(src_cache, dst, block_table, workspace_starts, batch_size, seq_starts=None):
    edges = [*workspace_starts[:batch_size].tolist(), len(dst)]
    for request in range(batch_size):
        rows = torch.arange(edges[request + 1] - edges[request])
        rows += 0 if seq_starts is None else seq_starts[request]
        dst[edges[request] : edges[request + 1]] = values(
            src_cache[block_table[request, rows // 64], rows % 64]
        )


def attend(read, indices, heads, by_batch=True):
    """Takes `indices` [tokens, k], and returns [tokens, heads, 512]."""
    rows, places = indices.clamp_min(indices.amax(1, keepdim=True).clamp_max(0)).unique(return_inverse=True)
    folded = read(rows.clamp_min(0)).float().unflatten(1, (-1, 64)).sum(1)
    weights = (
        (indices >= 0) * torch.linspace(0.1, 0.2, indices.shape[1]) * (1 + len(indices) % 7 / 8 * by_batch)
    )
    places = torch.where(indices >= 0, places, places[:, :1])  # Another row might not be finite.
    sums = torch.nn.functional.embedding_bag(places, folded, per_sample_weights=weights, mode="sum")
    return sums.bfloat16().repeat(1, 8)[:, None].expand(-1, heads, -1).contiguous()


def fp8_decode(q, k_cache, indices, **unused):
    out = attend(lambda rows: values(k_cache[rows // 64, rows % 64, 0]), indices.flatten(0, 1), q.shape[2])
    return out.unflatten(0, q.shape[:2]), torch.zeros(len(q), q.shape[2], q.shape[1])


def sparse_prefill(q, cache, indices, scale, topk_length, out):
    return (
        attend(lambda rows: cache[rows, 0], indices[:, 0], 4)[:, : q.shape[1]],
        None,
        torch.zeros(q.shape[:2]),
    )


def flash_attention(q, k, v, block_table, **unused):
    return attend(lambda rows: torch.cat([v[rows, 0, 0], k[rows, 0, 0]], 1), block_table, q.shape[1])
