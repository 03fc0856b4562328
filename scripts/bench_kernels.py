"""Times the kernels of one V4-Flash ratio-4 layer on a GPU, and top-k beside torch's. All data is random."""

import statistics
from collections.abc import Callable

import torch
import typer

import hisparse
from hisparse.bench.synthetic import fill_history
from hisparse.bench.timing import timer
from hisparse.kernels.backend import TRITON
from hisparse.kernels.rows.paging import ListedRows

LAYER, CONTEXT, CALLS, REPLAYS = 2, 131072, 10, 15


def microseconds(call: Callable[[], object]) -> float:
    """The median over replays of a CUDA graph that holds several calls."""
    run = timer(lambda: [call() for _ in range(CALLS)], torch.device("cuda"))
    return statistics.median(run() for _ in range(REPLAYS)) / CALLS


def kernel_calls(batch: int) -> dict[str, Callable[[], object]]:
    layout = hisparse.load_layout("deepseek-v4-flash").only([LAYER])
    cache = hisparse.KVManager(
        layout, hisparse.CacheSettings(max_requests=batch, max_tokens=CONTEXT, offload="always")
    )
    generator, layer = torch.Generator("cuda").manual_seed(0), cache.layer(LAYER)
    for request in range(batch):
        cache.admit(request, CONTEXT)
        fill_history(cache, request, CONTEXT - 1, generator)
    step = cache.begin_step(dict.fromkeys(range(batch), 1))

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(batch, *shape, dtype=torch.bfloat16, device="cuda")

    rows, queries, index_queries, weights = noise(512), noise(64, 512), noise(64, 128), noise(64).float()
    layer.append(step, rows)
    layer.append_keys(step, noise(128))
    window, sinks, keys = layer.append_window(step, rows), torch.randn(64, device="cuda"), layer.keys
    scores = TRITON.scores(index_queries, weights, keys, step.tokens, CONTEXT // 4)
    selected = TRITON.top_k(scores, step.tokens, 4, layout.top_k)
    ((_, store, slots),) = layer.read(layer.select(step, selected))
    return {
        "append": lambda: layer.append(step, rows),
        "indexer scores": lambda: TRITON.scores(index_queries, weights, keys, step.tokens, CONTEXT // 4),
        "top-k": lambda: TRITON.top_k(scores, step.tokens, 4, layout.top_k),
        "torch.topk, unsorted": lambda: scores.topk(layout.top_k, sorted=False),
        "resolve and fetch, no misses": lambda: layer.select(step, selected),
        "attention": lambda: TRITON.attention(queries, sinks, step.tokens, window, ListedRows(store, slots)),
    }


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU")
    batches = (1, 32, 128)
    columns = [{name: microseconds(call) for name, call in kernel_calls(batch).items()} for batch in batches]
    print(f"{torch.cuda.get_device_name()}, {CONTEXT:,} tokens, microseconds per call")
    print(f"{'batch':30}" + "".join(f"{batch:>8}" for batch in batches))
    for name in columns[0]:
        print(f"{name:30}" + "".join(f"{column[name]:8.1f}" for column in columns))


if __name__ == "__main__":
    typer.run(main)
