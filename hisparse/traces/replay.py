"""Drives a real cache, all pages spilled, with a trace, and checks every row that it returns."""

import torch
from msgspec import Struct, structs
from torch import Tensor

from hisparse.cache.manager import KVManager
from hisparse.cache.step import Step
from hisparse.errors import ConfigError
from hisparse.kernels.rows.codec import encode
from hisparse.layout.builder import MAX_TOP_K
from hisparse.layout.layout import Layout
from hisparse.memory.device import require_memory
from hisparse.offload.settings import CacheSettings, Policy
from hisparse.progress import Track, silent
from hisparse.traces.trace import Trace

_PREFILL_TOKENS = 4096
_REQUEST = "trace"


class ReplaySettings(Struct, frozen=True, kw_only=True):
    top_k: int | None = None  # Default: all the trace's columns.
    hot_rows: int | None = None  # Default: 2 x top_k.
    policy: Policy = "decayed"
    warmup_steps: int | None = None  # Default: 64, or none if the trace is no longer than that.
    device: str | None = None


class ReplayResult(Struct, frozen=True, kw_only=True):
    version: int = 1
    model: str
    device: str
    policy: str
    top_k: int
    hot_rows: int
    steps: int
    warmup_steps: int
    miss_rate: float
    miss_rate_by_layer: list[float]
    checked_rows: int
    wrong_rows: int


class _Writer:
    """Appends random rows to the cache, and keeps their bytes in plain tensors to check it against."""

    def __init__(self, cache: KVManager, rows: int) -> None:
        self._cache = cache
        self._generator = torch.Generator(cache.device).manual_seed(0)
        shape = (len(cache.layout.layers), rows, cache.layout.row_format.row_bytes)
        require_memory(
            shape[0] * shape[1] * shape[2], cache.device, "the copy that rows are checked against", "gpu"
        )
        self.expected = torch.empty(shape, dtype=torch.uint8, device=cache.device)

    def grow_to(self, rows: int, decoded_rows: int) -> Step:
        """The last rows are decoded, so they enter the hot buffer. Returns the last step."""
        ratio = self._cache.layout.ratio
        while (left := (rows - decoded_rows) * ratio - self._cache.length(_REQUEST)) > 0:
            self._append(min(left, _PREFILL_TOKENS))
        while True:
            step = self._append(1)
            if self._cache.length(_REQUEST) == rows * ratio:
                return step

    def _append(self, tokens: int) -> Step:
        cache, layout = self._cache, self._cache.layout
        start, ratio = cache.length(_REQUEST), layout.ratio
        step = cache.begin_step({_REQUEST: tokens})
        new_rows = slice(start // ratio, (start + tokens) // ratio)
        if count := new_rows.stop - new_rows.start:
            closing = slice(ratio - 1 - start % ratio, None, ratio)
            shape = (len(layout.layers), count, layout.row_format.elements)
            drawn = torch.randn(shape, generator=self._generator, device=cache.device)
            self.expected[:, new_rows] = encode(drawn, layout.row_format)
            values = drawn.new_zeros((tokens, shape[2]))
            for layer, rows in zip(layout.layers, drawn, strict=True):
                values[closing] = rows
                cache.layer(layer.index).append(step, values)
        return step


@torch.inference_mode()
def replay(trace: Trace, layout: Layout, settings: ReplaySettings, track: Track = silent) -> ReplayResult:
    """Trace layer i selects for the model's i-th selection group."""
    steps = len(trace.rows)
    layout = _fit_layout(trace, layout, settings.top_k)
    warmup = trace.warmup(settings.warmup_steps)
    hot_rows = 2 * layout.top_k if settings.hot_rows is None else settings.hot_rows
    tokens = int(trace.rows[-1]) * layout.ratio
    cache_settings = CacheSettings(
        max_requests=1, max_tokens=tokens, offload="always", hot_rows=hot_rows, policy=settings.policy
    )
    with KVManager(layout, cache_settings, settings.device) as cache:
        cache.admit(_REQUEST, tokens)
        writer = _Writer(cache, int(trace.rows[-1]))
        wrong, step = torch.zeros((), dtype=torch.int64, device=cache.device), None
        for number in track(range(steps), "Replaying"):
            if number == warmup:
                before = cache.stats().reads
            if new_rows := int(trace.rows[number]) - cache.length(_REQUEST) // layout.ratio:
                step = writer.grow_to(int(trace.rows[number]), min(new_rows, hot_rows) if step else 1)
            if step:
                selected = torch.from_numpy(trace.topk[number, :, None, : layout.top_k]).to(cache.device)
                wrong += _count_wrong_rows(cache, step, selected, writer.expected)
        stats = cache.stats()
    reads = [stats.reads[group] - before[group] for group in layout.groups]
    selected_by_group = (trace.topk[..., : layout.top_k] >= 0).sum(axis=(0, 2))
    return ReplayResult(
        model=layout.name,
        device=str(cache.device),
        policy=settings.policy,
        top_k=layout.top_k,
        hot_rows=hot_rows,
        steps=steps,
        warmup_steps=warmup,
        miss_rate=sum(reads[1:], reads[0]).miss_rate,
        miss_rate_by_layer=[counts.miss_rate for counts in reads],
        checked_rows=int(selected_by_group @ [len(layers) for layers in layout.groups.values()]),
        wrong_rows=int(wrong),
    )


def _fit_layout(trace: Trace, layout: Layout, top_k: int | None) -> Layout:
    _, layers, columns = trace.topk.shape
    top_k = columns if top_k is None else top_k
    if not 1 <= top_k <= min(columns, MAX_TOP_K):
        raise ConfigError(
            f"top-k is {top_k}, but the trace has {columns} columns and the limit is {MAX_TOP_K:,}"
        )
    if top_k < columns and not trace.ranked:
        raise ConfigError(f"the trace's columns are not ranked, so top-k must be all {columns} of them")
    layout.check_uniform("replay")
    trace.check_fits(layout)
    groups = list(layout.groups.values())
    return structs.replace(layout.only(layer for group in groups[:layers] for layer in group), top_k=top_k)


def _count_wrong_rows(cache: KVManager, step: Step, selected: Tensor, expected: Tensor) -> Tensor:
    found, slots, wanted, stored = [], [], [], iter(expected.view(torch.int32))
    for rows, (group, layers) in zip(selected, cache.layout.groups.items(), strict=True):
        selection = cache.layer(group).select(step, rows)
        for layer in layers:
            ((_, store, own),) = cache.layer(layer).read(selection)
            differences = store.read(own[0])[:, 0].view(torch.int32)
            differences ^= next(stored).index_select(0, rows[0].clamp_min(0))
            found.append(differences.amax(1) | differences.amin(1))  # Several times faster than `any`.
            slots.append(own[0])
            wanted.append(rows[0])
    differs, present = torch.cat(found) != 0, torch.cat(slots) >= 0
    return torch.where(torch.cat(wanted) >= 0, differs | ~present, present).sum()
