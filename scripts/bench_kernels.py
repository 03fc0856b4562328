"""Times the kernels of V4-Flash's attention at 128K on a GPU, beside CUDA vLLM's if that is installed.

All data is random. Every result is first compared with that of the kernel's torch twin.
"""

import importlib.util
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import typer
from torch import Tensor

from hisparse.bench.timing import timer
from hisparse.kernels.attention.sparse import Window
from hisparse.kernels.backend import TORCH, TRITON
from hisparse.kernels.rows.batch import Tokens
from hisparse.kernels.rows.codec import quantise
from hisparse.kernels.rows.paging import ListedRows, PagedRows
from hisparse.kernels.rows.store import RowStore
from hisparse.layout import formats
from hisparse.layout.layout import PAGE_ROWS

CONTEXT, RATIO, HEADS, K, WINDOW = 131072, 4, 64, 512, 128
KEYS, BATCHES, REPLAYS = CONTEXT // RATIO, (1, 32, 256), 15
LAYERS = 8  # That take turns, so that a large batch does not find its rows in the L2 cache.
TOLERANCE = 1e-2  # Hopper sums e4m3 products with fewer bits than float32 has.
CHECKED = slice(-2, None)  # The requests that are compared with the twin.
DEVICE = torch.device("cuda", 0)


class Case(NamedTuple):
    """Each function takes a layer's number. The twin computes only the checked requests."""

    name: str
    twin: Callable[[int], Tensor]
    ours: Callable[[int], Tensor]
    theirs: Callable[[int], Tensor] | None


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def ints(count: int, value: int | None = None) -> Tensor:
    numbers = torch.arange(count, dtype=torch.int32, device=DEVICE)
    return numbers if value is None else numbers.fill_(value)


def shuffled(batch: int, each: int) -> Tensor:
    return torch.randperm(batch * each, dtype=torch.int32, device=DEVICE).view(batch, each)


def last_tokens(batch: int) -> Tokens:
    return Tokens(ints(batch), ints(batch, CONTEXT - 1), ints(batch, CONTEXT - 1))


def stores(format: formats.RowFormat, rows: int) -> list[RowStore]:
    store = RowStore.empty(format, rows, PAGE_ROWS, DEVICE, LAYERS)
    TRITON.append(noise(rows, format.elements), (store, ints(rows)))
    store.pages[:, 1:] = store.pages[:, :1]
    return [store.layer(index) for index in range(LAYERS)]


def scan(name: str, format: formats.RowFormat, batch: int) -> Case:
    """Ours also rounds its queries, which vLLM does in an earlier kernel."""
    table, tokens = shuffled(batch, KEYS // PAGE_ROWS), last_tokens(batch)
    keys = [PagedRows(store, table, RATIO) for store in stores(format, batch * KEYS)]
    queries, weights = noise(batch, HEADS, format.elements), noise(batch, HEADS).float()
    codes, scales = quantise(queries.float())
    scaled, lengths = weights * scales[..., 0], ints(batch, KEYS)[:, None]
    schedules: list[Tensor] = []  # vLLM makes one for all layers of a step.

    def deep_gemm(layer: int) -> Tensor:
        from vllm.utils import deep_gemm as peer

        if not schedules:
            schedules.append(peer.get_paged_mqa_logits_metadata(lengths, PAGE_ROWS, peer.get_num_sms()))
        cache = keys[layer].store.flashmla_view()
        return peer.fp8_fp4_paged_mqa_logits(
            (codes[:, None], None), cache, scaled, lengths, table, *schedules, KEYS
        )

    return Case(
        name,
        lambda layer: TORCH.scores(
            queries[CHECKED], weights[CHECKED], keys[layer], tokens.cut(CHECKED), KEYS
        ),
        lambda layer: TRITON.scores(queries, weights, keys[layer], tokens, KEYS),
        deep_gemm if format.fp8_elements else None,
    )


def top_k(scores: Tensor) -> Case:
    """Ours lists its rows in order, and vLLM's in none."""
    tokens, lengths = last_tokens(len(scores)), ints(len(scores), KEYS)[:, None]

    def vllm(layer: int) -> Tensor:
        from vllm.model_executor.layers.indexer_topk import get_indexer_topk

        get_indexer_topk("auto")(scores, lengths, 1, rows := lengths.new_empty((len(scores), K)), K, KEYS)
        return rows

    return Case(
        "top-k",
        lambda layer: TORCH.top_k(scores[CHECKED], tokens.cut(CHECKED), RATIO, K),
        lambda layer: TRITON.top_k(scores, tokens, RATIO, K),
        vllm,
    )


def attention(rows: int, batch: int) -> Case:
    format, tokens, slots = formats.v4_fp8(), last_tokens(batch), shuffled(batch, rows)
    histories = [ListedRows(store, slots) for store in stores(format, batch * rows)]
    base = ints(batch) * WINDOW
    windows = [Window(store, base, WINDOW, WINDOW) for store in stores(format, batch * WINDOW)]
    queries, sinks = noise(batch, HEADS, format.elements), noise(HEADS).float()
    recent = ints(batch * WINDOW).view(batch, 1, WINDOW)
    schedules: list[object] = []
    lengths = {"topk_length": ints(batch, WINDOW), "extra_topk_length": ints(batch, rows)}

    def twin(layer: int) -> Tensor:
        window = windows[layer]._replace(base=base[CHECKED])
        history = histories[layer]._replace(slots=slots[CHECKED])
        return TORCH.attention(queries[CHECKED], sinks, tokens.cut(CHECKED), window, history)

    def flashmla(layer: int) -> Tensor:
        from vllm.v1.attention.ops import flashmla as peer

        if not schedules:
            schedules.append(peer.get_mla_metadata()[0])
        return peer.flash_mla_with_kvcache(
            q=queries[:, None],
            k_cache=windows[layer].store.flashmla_view(),
            block_table=None,
            cache_seqlens=None,
            head_dim_v=format.elements,
            tile_scheduler_metadata=schedules[0],
            softmax_scale=format.elements**-0.5,
            is_fp8_kvcache=True,
            indices=recent,
            attn_sink=sinks,
            extra_k_cache=histories[layer].store.flashmla_view(),
            extra_indices_in_kvcache=slots[:, None],
            **lengths,
        )[0][:, 0]

    return Case(
        f"attention to {rows:,} rows",
        twin,
        lambda layer: TRITON.attention(queries, sinks, tokens, windows[layer], histories[layer]),
        flashmla,
    )


def cases(batch: int) -> Iterator[Case]:
    yield (fp8 := scan("scan", formats.key_fp8(), batch))
    yield scan("scan of FP4 keys", formats.key_rotated_fp4(), batch)
    yield top_k(fp8.ours(0))
    yield from (attention(rows, batch) for rows in (K, CONTEXT // 128))


def microseconds(case: Case, kernel: Callable[[int], Tensor]) -> float:
    found, wanted = kernel(0)[CHECKED], case.twin(0)
    if found.is_floating_point():
        is_right = (found.float() - wanted.float()).norm() < TOLERANCE * wanted.float().norm()
    else:
        is_right = (found.sort().values == wanted).all()
    if not is_right:
        raise SystemExit(f"{case.name}: a kernel differs from the twin")
    run = timer(partial(_each_layer, kernel), DEVICE)
    return statistics.median(run() for _ in range(REPLAYS)) / LAYERS


def _each_layer(kernel: Callable[[int], Tensor]) -> None:
    for layer in range(LAYERS):
        kernel(layer)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU")
    if has_vllm := bool(importlib.util.find_spec("vllm")):
        from vllm.v1.worker.workspace import init_workspace_manager

        init_workspace_manager(DEVICE)
    cells: dict[str, list[str]] = {}
    for case in (case for batch in BATCHES for case in cases(batch)):
        kernels = filter(None, (case.ours, case.theirs if has_vllm else None))
        cells.setdefault(case.name, []).append(
            " / ".join(f"{microseconds(case, one):.1f}" for one in kernels)
        )
    print(f"{torch.cuda.get_device_name()}: microseconds for a layer, ours" + " / vLLM's" * has_vllm)
    for name, row in {"batch": [*map(str, BATCHES)], **cells}.items():
        print(f"{name:26}" + "".join(f"{cell:>18}" for cell in row))


if __name__ == "__main__":
    typer.run(main)
