"""Makes CUDA vLLM repeat its own bits, and its dummy weights depend on the rows."""

import torch


def register():
    from vllm.model_executor.kernels.mhc import tilelang_kernels, warmup
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

    from hisparse_vllm_bench.weights import enliven_dummy_weights

    enliven_dummy_weights()
    vars(torch.accelerator).setdefault(
        "empty_host_cache", lambda: None
    )  # vLLM ends with it; torch 2.11 lacks it.
    for name in ("forward", "forward_prefill"):
        setattr(SparseIndexerTopk, name, _sorted(getattr(SparseIndexerTopk, name)))
    # Every further number of splits is a kernel that takes 20 s to compile.
    tilelang_kernels.compute_num_split = warmup.compute_num_split = lambda *arguments: 16


def _sorted(top_k):
    """vLLM's top-k lists rows in no fixed order, and attention sums them as listed."""

    def sorted_top_k(module, logits, first, second, out, *others):
        top_k(module, logits, first, second, out, *others)
        out.copy_(out.sort(descending=True).values)

    return sorted_top_k
