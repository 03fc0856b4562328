"""Runs CUDA vLLM's V4.1 on a CPU: its model, attention layers and metadata, with stand-ins for the kernels.

These address their caches as the real ones do. As on a GPU, a new row and a decode depend on the number of
tokens in the call. A decoder layer is only its attention.
"""

import functools
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from cpu_v32 import attend, enliven
from torch import nn
from vllm.forward_context import get_forward_context

DECODE = "vllm.models.deepseek_v41.nvidia.specialized_decode"


@functools.cache
def install():
    from vllm.models.deepseek_v41 import attention, compressor, sparse_mla
    from vllm.models.deepseek_v41.nvidia import dspark, flashmla, model
    from vllm.v1.attention.backends.mla import indexer, sparse_swa
    from vllm.v1.worker.workspace import WorkspaceManager

    enliven()
    sys.modules[f"{DECODE}.ampere.sparse_mla"] = SimpleNamespace(sparse_mla=hopper_decode)
    sys.modules[f"{DECODE}.hopper.indexer"] = SimpleNamespace(
        HopperIndexer=attention.DeepseekV4Indexer, HopperIndexerCache=attention.DeepseekV4IndexerCache
    )
    flashmla.compute_global_topk_indices_and_lens = convert_with_one_stride
    for backend in (sparse_mla.DeepseekV4SparseMLABackend, indexer.DeepseekV41IndexerBackend):
        backend.get_supported_kernel_block_sizes = staticmethod(lambda spec=None: [64])
    torch.cuda.Stream, torch.cuda.is_current_stream_capturing = mock.Mock, lambda: False
    for module in (model, dspark):
        module.DeepseekV4DecoderLayer = Layer
        module.mhc_post_tilelang = module.hc_collapse_triton = lambda states, *unused: states
    model.DeepseekV4Model.finalize_mhc_broadcast_weights = lambda model: None
    layer = flashmla.DeepseekV4FlashMLAAttention
    layer._can_fuse_query_quant, layer._fused_qnorm_rope_kv_insert = False, prepare
    layer._o_proj = lambda layer, out, positions: out[:, 0, : layer.hidden_size]
    layer.get_padded_num_q_heads = classmethod(lambda cls, heads: heads)
    torch.ops._C.fused_deepseek_v4_kv_rope_insert = lambda kv, cache, slots, *unused: put(cache, slots, kv)
    attention.fused_q_kv_rmsnorm = lambda q, kv, *unused: (q, kv)
    attention.fused_indexer_q_rope_quant = probes
    attention.indexer_k_norm_rope_store = lambda keys, *given: put(given[4], given[5], keys)
    attention.fill_short_context_topk_indices = mock.MagicMock(**{"__getitem__.return_value": select_all})
    attention.SparseAttnIndexer.forward_cpu = functools.partialmethod(
        select, attention.SparseAttnIndexer.forward_cpu
    )
    wide = {"forward": lambda linear, x: nn.functional.linear(x.float(), linear.weight)}
    compressor.DeepseekV4CompressorKVScoreLinear = type(
        "Wide", (compressor.DeepseekV4CompressorKVScoreLinear,), wide
    )
    compressor.fused_save_compress_norm, compressor.rope_quant_insert = compress, insert
    type(sparse_swa._COMPUTE_SWA_INDICES_AND_LENS_KERNEL).__call__ = windows
    type(sparse_swa._COMPUTE_DSPARK_NONCAUSAL_SWA_INDICES_KERNEL).__call__ = draft_windows
    sparse_swa.get_mla_metadata = lambda: (object(), None)
    workspace = WorkspaceManager(torch.device("cpu"))
    flashmla.current_workspace_manager = lambda: workspace
    flashmla.compute_fp8_einsum_recipe = lambda size: (None, None)
    flashmla.dequantize_and_gather_k_cache, flashmla.combine_topk_swa_indices = gather, combine
    flashmla.flash_mla_with_kvcache, flashmla.flash_mla_sparse_fwd = flashmla_decode, prefill


class Layer(nn.Module):
    engram = ffn = None

    def __init__(self, config, prefix, topk_indices_buffer, candidate_block_buffer=None, **unused):
        from vllm.models.deepseek_v41.nvidia import model

        super().__init__()
        with mock.patch.object(model, "is_hopper", lambda: True):
            kind = model._select_dsv4_attn_cls(config)
        self.attn = kind(config, f"{prefix}.attn", topk_indices_buffer, None, candidate_block_buffer)

    def forward(self, x, positions, *others, capture_previous_aux=False, **unused):
        x = x[:, 0] if x.dim() == 3 else x
        out = nn.functional.rms_norm(x + self.attn(positions, x), x.shape[1:])
        return out, x, x, x, x, x if capture_previous_aux else None

    def write_kv(self, x, positions, *unused):
        self.attn.forward_kv(positions, x)


def parts(cache):
    """A page's bodies and then its tails, each as bfloat16 [pages, rows, values]."""
    rows, size = cache.shape[1], cache.shape[-1]
    body, words = size // 64 * 64, cache.flatten(1).view(torch.bfloat16)
    return [part.unflatten(1, (rows, -1)) for part in words.split(rows * body // 2, 1)]


def put(cache, slots, values):
    slots, values, first = slots[slots >= 0], values[: len(slots)][slots >= 0], 0
    for part in parts(cache):
        part[slots // cache.shape[1], slots % cache.shape[1]] = values[:, first : first + part.shape[2]]
        first += part.shape[2]


def get(cache, slots):
    rows = torch.cat([part[slots // cache.shape[1], slots % cache.shape[1]] for part in parts(cache)], -1)
    return nn.functional.pad(rows, (0, 512 - rows.shape[-1]))


def prepare(layer, q, kv, positions, metadata):
    if metadata:
        put(layer.swa_cache_layer.kv_cache, metadata[layer.swa_cache_layer.prefix].slot_mapping, kv)
    return q


def compress(scores, positions, ring, slots, starts, requests, _, __, ratio, latent, **unused):
    """At ratio 2 a row adds the token before, which for a chunk's first one is in its request's ring."""
    own = scores[:, :512] * (1 + len(scores) % 5 / 8)
    if ratio == 2:
        before, size = scores[:, 512:].roll(1, 0), ring.shape[1]
        for first, end in zip(starts.tolist(), starts[1:].tolist(), strict=False):
            if first < end and slots[first] >= 0:
                before[first] = ring[slots[first] // size, (slots[first] - 1) % size, 512:]
                last = slice(max(end - size, first), end)
                ring[slots[last] // size, slots[last] % size] = scores[last].float()
        own = own + before
    latent.copy_(own)


def insert(latent, positions, _, cache, slots, ratio, fp8_scale=None):
    put(cache, slots.masked_fill((positions[: len(slots)] + 1) % ratio > 0, -1), latent)


def probes(positions, q, _, weights, *unused, **options):
    return q * torch.cos(positions[:, None, None] * torch.arange(128)), weights


def select_all(selected, positions, TOP_K, COMPRESS_RATIO, **unused):
    rows = torch.arange(TOP_K).expand(len(positions), -1)
    selected[: len(positions)] = rows.masked_fill(rows >= (positions[:, None] + 1) // COMPRESS_RATIO, -1)


def select(op, stock, hidden, probes, *others):
    """Each token's rows, the latest first. A model of V4 in the same process keeps its own kernel."""
    if "v41" not in type(op.k_cache).__module__:
        return stock(op, hidden, probes, *others)
    if (metadata := get_forward_context().attn_metadata) is None:
        return
    layer, ratio, k = op.k_cache.prefix.removesuffix(".indexer.k_cache"), op.compress_ratio, op.topk_tokens
    batch, cache = metadata[f"{layer}.swa_cache"], op.k_cache.kv_cache
    starts, size = batch.query_start_loc.tolist(), cache.shape[1]
    for first, end, length, table in zip(
        starts, starts[1:], batch.seq_lens.tolist(), metadata[layer].block_table, strict=False
    ):
        rows = torch.arange(length // ratio)
        keys = get(cache, table[rows // size] * size + rows % size)[:, :66]
        scores = probes[first:end, 0, :66].double() @ keys.double().T
        later = rows >= (torch.arange(length - end + first, length)[:, None] + 1) // ratio
        best = scores.masked_fill_(later, -torch.inf).topk(min(k, len(rows)))
        chosen = best.indices.masked_fill(best.values.isinf(), -1).sort(descending=True).values
        op.topk_indices_buffer[first:end] = nn.functional.pad(chosen, (0, k - chosen.shape[1]), value=-1)


def windows(_, indices, lengths, window, *given, num_tokens, token_offset, has_image=None):
    """Only those of decodes are read."""
    if has_image is None:
        starts, ends, requests, valid, table, size, floors = given[-7:]
        own = requests[:num_tokens]
        positions = ends[own] - starts[own + 1] + torch.arange(num_tokens)
        seen = positions[:, None] - torch.arange(window)
        seen = seen.masked_fill(seen < floors[own, None], -1)
        indices[:num_tokens, 0], lengths[:num_tokens] = convert(seen, requests, table, size, valid)


def draft_windows(_, indices, lengths, window, width, starts, ends, requests, valid, table, size, **named):
    count = named["num_tokens"]
    seen = (ends[requests[:count], None] - 1 - torch.arange(width)).clamp_min(-1)
    seen[:, window:] = -1
    indices[:count, 0], lengths[:count] = convert(seen, requests, table, size, valid)


def convert(rows, requests, table, size, valid):
    slots = table[requests[: len(rows), None], rows.clamp_min(0) // size] * size + rows % size
    return slots.masked_fill(rows < 0, -1), (rows >= 0).sum(1) * valid[: len(rows)]


def convert_with_one_stride(rows, requests, table, size, valid):
    """The real kernel is compiled for each stride of its table."""
    metadata = get_forward_context().attn_metadata.values()
    assert table.stride(0) in {
        0,
        *(own.block_table.stride(0) for own in metadata if hasattr(own, "block_table")),
    }
    return convert(rows, requests, table, size, valid)


def gather(out, cache, seq_lens, gather_lens, block_table, block_size, offset):
    assert block_size == cache.shape[1]
    for request, end in enumerate(seq_lens.tolist()):
        rows = torch.arange(0 if gather_lens is None else end - gather_lens[request], end)
        slots = block_table[request, rows // block_size] * block_size + rows % block_size
        out[request, offset : offset + len(rows)] = get(cache, slots)


def combine(selected, starts, ends, gathered, window, ratio, k, width, first_window_row, out):
    requests = torch.arange(len(ends)).repeat_interleave(starts.diff())
    back = (starts[requests + 1] - starts[0] - torch.arange(len(requests)))[:, None] + torch.arange(window)
    seen = (gathered[requests, None] - back).clamp_min(-1)
    rows = torch.cat([selected[:, :k], torch.where(seen < 0, -1, seen + first_window_row)], 1)
    return torch.where(rows < 0, -1, rows + width * requests[:, None]), None


def prefill(q, kv, indices, out, **unused):
    """It is V4's kernel, which gives each token a program of its own."""
    out.copy_(attend(lambda rows: kv[rows, 0], indices[:, 0], q.shape[1], by_batch=False))


def hopper_decode(q, window, seen, _, history, slots, lengths, *others, **unused):
    """Its bits also depend on how many rows the call's other tokens read."""
    out = attend(functools.partial(get, window), seen, q.shape[1])
    if history is not None:
        out += attend(functools.partial(get, history), slots, q.shape[1]) * (1 + lengths.sum() % 3 / 8)
    others[-1].copy_(out)


def flashmla_decode(q, k_cache, indices, extra_k_cache, extra_indices_in_kvcache, out, **named):
    history = (
        (None, None) if extra_k_cache is None else (extra_k_cache[:, :, 0], extra_indices_in_kvcache[:, 0])
    )
    hopper_decode(
        q[:, 0], k_cache[:, :, 0], indices[:, 0], None, *history, named["extra_topk_length"], out[:, 0]
    )
    return out, None
