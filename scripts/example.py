"""Uses the cache without a model: stores one layer's rows, then reads selections of them back."""

import torch

import hisparse

LAYER, PROMPT, REPLY = 2, 8192, 16

layout = hisparse.load_layout("deepseek-v4-flash", kv_format="bfloat16").only([LAYER])
settings = hisparse.CacheSettings(max_requests=1, max_tokens=PROMPT + REPLY, offload="always")

with hisparse.KVManager(layout, settings) as cache:
    # One row for each token. The cache keeps those of the tokens that close a group of four.
    rows = torch.randn(PROMPT + REPLY, 512, dtype=torch.bfloat16, device=cache.device)
    layer = cache.layer(LAYER)

    cache.admit("request", max_tokens=PROMPT + REPLY)
    layer.append(cache.begin_step({"request": PROMPT}), rows[:PROMPT])

    for position in range(PROMPT, PROMPT + REPLY):
        step = cache.begin_step({"request": 1})
        layer.append(step, rows[position : position + 1])
        top_k = torch.randperm((position + 1) // 4, dtype=torch.int32, device=cache.device)[
            None, : layout.top_k
        ]
        selection = layer.select(step, top_k)  # Fetches the rows that are not on the GPU.
        # An attention kernel would take `layer.read(selection)`: a paged store, and slots in it.
        assert torch.equal(layer.gather(selection), rows[4 * top_k + 3].float())

    reads = cache.stats().total_reads
    print(f"{reads.selected:,} rows read, {reads.misses:,} of them from host memory; every row was right")
    cache.release("request")
