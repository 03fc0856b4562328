"""Times the indexer's scan of one V4-Flash layer over FP8 and over FP4 keys, on a GPU. All data is random."""

import statistics

import torch
import typer

from hisparse.bench.timing import timer
from hisparse.kernels.backend import TORCH, TRITON
from hisparse.kernels.rows.batch import Tokens
from hisparse.kernels.rows.paging import PagedRows
from hisparse.kernels.rows.store import RowStore
from hisparse.layout.builder import KeyFormat, load_layout
from hisparse.layout.layout import PAGE_ROWS

CONTEXT, HEADS, BATCHES, REPLAYS = 131072, 64, (32, 256), 15
LAYERS = 8  # That are scanned in turn, so that no scan finds its keys in the L2 cache.
TOLERANCE = 1e-2  # Hopper sums e4m3 products with fewer bits than float32 has.


def measure(key_format: KeyFormat, batch: int, device: torch.device) -> tuple[float, float]:
    """Microseconds for a scan with its queries' rounding, and the keys' bytes. It checks two requests."""
    layout = load_layout("deepseek-v4-flash", key_format=key_format)
    format, rows = layout.key_format, CONTEXT // layout.ratio
    store = RowStore.empty(format, batch * rows, PAGE_ROWS, device, LAYERS)
    slots = torch.arange(store.rows, dtype=torch.int32, device=device)
    TRITON.append(
        torch.randn(store.rows, format.elements, dtype=torch.bfloat16, device=device), (store, slots)
    )
    store.pages[:, 1:] = store.pages[:, :1]
    table = torch.randperm(len(store.pages), dtype=torch.int32, device=device).view(batch, -1)
    layers = [PagedRows(store.layer(index), table, layout.ratio) for index in range(LAYERS)]
    last = torch.full((batch,), CONTEXT - 1, dtype=torch.int32, device=device)
    tokens = Tokens(slots[:batch], last, last)
    queries = torch.randn(batch, HEADS, format.elements, dtype=torch.bfloat16, device=device)
    weights = torch.randn(batch, HEADS, device=device)
    found = TRITON.scores(queries, weights, layers[0], tokens, rows)[-2:]
    twin = TORCH.scores(queries[-2:], weights[-2:], layers[0], tokens.cut(slice(-2, None)), rows)
    if not (error := float((found - twin).norm() / twin.norm())) < TOLERANCE:
        raise SystemExit(f"the {key_format} scan at batch {batch} differs from its twin by {error:.2g}")
    run = timer(lambda: [TRITON.scores(queries, weights, keys, tokens, rows) for keys in layers], device)
    return statistics.median(run() for _ in range(REPLAYS)) / LAYERS, store.rows * format.row_bytes


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU")
    print(f"{torch.cuda.get_device_name()}, {CONTEXT:,} tokens, one layer")
    for batch in BATCHES:
        formats: tuple[KeyFormat, ...] = ("fp8", "fp4")
        fp8, fp4 = (measure(name, batch, torch.device("cuda", 0)) for name in formats)
        both = (f"{time:7.1f} us ({size / time / 1e6:.2f} TB/s)" for time, size in (fp8, fp4))
        print("batch {:3}: fp8 {}, fp4 {}, fp4 over fp8 {:.2f}".format(batch, *both, fp4[0] / fp8[0]))


if __name__ == "__main__":
    typer.run(main)
