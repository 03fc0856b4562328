"""Counts the misses of a cache that has GPU memory to spare, with and without lending it to hot buffers.

It drives the real cache with a built-in trace, which every request follows. No row is written or checked.
"""

import torch
import typer
from msgspec import structs

from hisparse import CacheSettings, KVManager, Layout, load_layout
from hisparse.cache.sizing import Sizing
from hisparse.traces.trace import Trace, load_trace

REQUESTS, LINES, WARM_UP_STEPS = 2, 8, 192
SPARE_SHARES = (0.15, 0.5)  # Of the pages that the requests have beyond their hot buffers.


def budget(layout: Layout, settings: CacheSettings, share: float) -> int:
    sizing = Sizing.of(layout, settings)
    geometry, spare_lines = sizing.geometry, LINES - REQUESTS
    least = sizing.least_gpu_bytes - spare_lines * geometry.arena_bytes(geometry.table_pages, offloaded=True)
    return least + int(share * REQUESTS * (geometry.table_pages - geometry.hot_pages)) * geometry.page_bytes


@torch.inference_mode()
def miss_rate(trace: Trace, layout: Layout, settings: CacheSettings) -> float:
    with KVManager(layout, settings) as cache:
        for request in range(REQUESTS):
            cache.admit(request, settings.max_tokens)
            cache.begin_step({request: (int(trace.rows[0]) - 1) * layout.ratio})
        for number, selected in enumerate(torch.from_numpy(trace.topk).to(cache.device)):
            if number == WARM_UP_STEPS:
                before = cache.stats().total_reads
            while cache.length(0) < trace.rows[number] * layout.ratio:
                step = cache.begin_step(dict.fromkeys(range(REQUESTS), 1))
            for group, rows in zip(layout.groups, selected, strict=True):
                cache.layer(group).select(step, rows.expand(REQUESTS, -1))
        return (cache.stats().total_reads - before).miss_rate


def main(traces: list[str]) -> None:
    model = load_layout("deepseek-v4-flash")
    for name in traces:
        trace = load_trace(name)
        layout = model.only([*model.groups][: trace.topk.shape[1]])
        settings = CacheSettings(max_requests=LINES, max_tokens=int(trace.rows[-1]) * layout.ratio)
        for share in SPARE_SHARES:
            lending = structs.replace(settings, gpu_bytes=budget(layout, settings, share))
            rates = [
                miss_rate(trace, layout, own) for own in (structs.replace(lending, promote_pages=0), lending)
            ]
            print(f"{name}, {share:.0%} spare: {rates[0]:.2%} as resident pages, {rates[1]:.2%} with banks")


if __name__ == "__main__":
    typer.run(main)
