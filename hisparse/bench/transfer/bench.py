"""Times the hand-over of one long request between two processes, by each path."""

import itertools
import statistics
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import partial

import torch
from msgspec import Struct, structs

from hisparse.bench.transfer.contents import digest
from hisparse.bench.transfer.decoder import IMPORTED, Decode, Import, clock
from hisparse.bench.transfer.prefiller import Prefiller, Route
from hisparse.cache import shipping
from hisparse.cache.manager import KVManager
from hisparse.cache.sizing import Sizing
from hisparse.errors import ConfigError, TransferError
from hisparse.layout.builder import KeyFormat, build_layout
from hisparse.layout.config import load_config
from hisparse.layout.layout import Layout
from hisparse.memory.device import choose_device
from hisparse.offload.settings import CacheSettings
from hisparse.progress import Track, silent
from hisparse.transport.importer import Importer
from hisparse.transport.settings import TransferSettings

MODEL = "deepseek-v4-flash"
_WARMUP_STEPS = 8
# The CPU keeps the real caches, but decodes through narrow projections.
_NARROW = {"hidden_size": 256, "num_attention_heads": 8, "q_lora_rank": 64, "o_lora_rank": 16}


class TransferBenchSettings(Struct, frozen=True, kw_only=True):
    """A size left as None is chosen to suit the device. With 0 `steps`, decode is not measured."""

    context: int | None = None
    layers: int | None = None
    repeats: int = 9
    steps: int | None = None
    chunk_bytes: int = TransferSettings().chunk_bytes
    key_format: KeyFormat = "fp8"
    device: str | None = None


class RouteResult(Struct, frozen=True, kw_only=True):
    """From the request for a ticket until the import is admitted, with its keys and state on the GPU."""

    gb_per_second: float  # By the median time.
    ms: float
    least_ms: float
    most_ms: float
    transfer_ms: float  # Of `ms`, the part between the two host pools.
    path: str


class Slowdown(Struct, frozen=True, kw_only=True):
    """Mean step times of a decode batch, alone and while staged imports follow one another."""

    requests: int
    context: int
    alone_ms: float
    importing_ms: float
    longest_ms: float
    imports_per_second: float
    ms_per_import: float | None  # The decode time that each one cost.


class TransferResult(Struct, frozen=True, kw_only=True):
    version: int = 1
    model: str
    device: str
    key_format: KeyFormat = "fp8"
    layers: int
    context: int
    bytes: int
    routes: dict[str, RouteResult]
    staged_over_direct: float
    checksum_cost: float  # The fraction that checksums add to a staged import.
    decode: Slowdown | None


def bench_transfer(settings: TransferBenchSettings, track: Track = silent) -> TransferResult:
    device = choose_device(settings.device)
    on_gpu = device.type == "cuda"
    config = load_config(MODEL) if on_gpu else load_config(MODEL).replace(**_NARROW)
    layout = build_layout(config, key_format=settings.key_format)
    context = settings.context or (131072 if on_gpu else 16384)
    layers = settings.layers or (len(layout.layers) if on_gpu else 5)
    if not 3 <= layers <= len(layout.layers):
        raise ConfigError(f"layers must be from 3, the first that is offloaded, to {len(layout.layers)}")
    layout, requests = layout.only(range(layers)), 8 if on_gpu else 2
    steps = (100 if on_gpu else 10) if settings.steps is None else settings.steps
    decode_tokens, all_steps = context // 4, _WARMUP_STEPS + 2 * steps
    ours = _roomy(layout, requests + 1 if steps else 1, max(context, decode_tokens + all_steps))
    staged = TransferSettings(path="staged", chunk_bytes=settings.chunk_bytes, timeout_seconds=600)
    direct = structs.replace(staged, path="direct")
    routes = {
        "staged": Route(staged),
        "staged_unchecked": Route(structs.replace(staged, checksums=False)),
        "direct": Route(direct),
        "direct_from_host": Route(direct, from_host=True),
        "auto": Route(structs.replace(staged, path="auto")),
    }
    with ExitStack() as stack:
        prefiller = stack.enter_context(closing(Prefiller(layout, _roomy(layout, 1, context), device)))
        cache = stack.enter_context(KVManager(layout, ours, device))
        expected, starts, results = prefiller.answer(), {}, {}
        for name, route in routes.items():
            importer = stack.enter_context(
                closing(Importer(route.settings, shipping.describe(layout), device))
            )
            starts[name] = partial(Import, cache, prefiller, route, importer, context)
            repeats = settings.repeats if route.settings.path == "staged" else min(settings.repeats, 2)
            results[name], size = _time(
                cache, starts[name], track(range(repeats, -1, -1), f"Importing: {name}")
            )
            _check(cache, expected, name)
        slowdown = None
        if steps:
            decode = Decode(cache, config, requests, decode_tokens, all_steps)
            alone, importing, imports = _interfere(decode, starts["staged"], steps, device, track)
            _check(cache, expected, "staged")
            slowdown = Slowdown(
                requests=requests,
                context=decode_tokens,
                alone_ms=statistics.mean(alone) * 1e3,
                importing_ms=statistics.mean(importing) * 1e3,
                longest_ms=max(importing) * 1e3,
                imports_per_second=imports / sum(importing),
                ms_per_import=(sum(importing) - sum(alone)) / imports * 1e3 if imports else None,
            )
    return TransferResult(
        key_format=settings.key_format,
        model=MODEL,
        device=torch.cuda.get_device_name(device) if on_gpu else "CPU",
        layers=layers,
        context=context,
        bytes=size,
        routes=results,
        staged_over_direct=results["direct"].ms / results["staged"].ms,
        checksum_cost=results["staged"].ms / results["staged_unchecked"].ms - 1,
        decode=slowdown,
    )


def _roomy(layout: Layout, requests: int, tokens: int) -> CacheSettings:
    """With host memory for a snapshot beside the requests."""
    settings = CacheSettings(max_requests=requests, max_tokens=tokens, offload="always")
    sizing = Sizing.of(layout, settings)
    host_bytes = (requests + 1) * sizing.request_host_bytes + 2 * sizing.request_gpu_bytes
    return structs.replace(settings, host_bytes=host_bytes)


def _time(cache: KVManager, start: Callable[[], Import], rounds: Iterable[int]) -> tuple[RouteResult, int]:
    """The first round connects and compiles, and is not counted. The last is the one to check."""
    times, pulls = [], []
    for rounds_left in rounds:
        cache.release(IMPORTED)
        if not rounds_left:
            _poison(cache)
        started = clock(cache.device)
        (handover := start()).advance(block=True)
        times.append((clock(cache.device) - started) * 1e3)
        assert handover.pull
        pulls.append(handover.pull)
    median = statistics.median(times[1:])
    return RouteResult(
        gb_per_second=handover.nbytes / median / 1e6,
        ms=median,
        least_ms=min(times[1:]),
        most_ms=max(times[1:]),
        transfer_ms=statistics.median(pull.seconds for pull in pulls[1:]) * 1e3,
        path=str(pulls[-1].path),
    ), handover.nbytes


def _poison(cache: KVManager) -> None:
    """So that what an earlier import left cannot pass the check."""
    pools = cache.pools
    for tensor in (pools.arena.blocks.units, pools.lines.windows, *pools.lines.ring_stacks.values()):
        tensor.fill_(255)
    pools.host_rows.memory.tensor.numpy().fill(
        255
    )  # Torch's threads would go on spinning into the timed part.


def _check(cache: KVManager, expected: list[int], route: str) -> None:
    if digest(cache, IMPORTED) != expected:
        raise TransferError(
            f"the request imported by the route {route} differs from its original", "checksum"
        )


def _interfere(
    decode: Decode, start: Callable[[], Import], steps: int, device: torch.device, track: Track
) -> tuple[list[float], list[float], int]:
    """The seconds of each step alone and beside imports, and how many of those were admitted."""
    # Freeing the last import moves the decoding requests' blocks, which compiles a kernel.
    start().advance(block=True)
    ticks, imports, handover = [clock(device)], 0, None
    for number in track(range(_WARMUP_STEPS + 2 * steps), "Decoding"):
        if number >= _WARMUP_STEPS + steps and (handover is None or handover.advance(block=False)):
            imports, handover = imports + bool(handover), start()
        decode.step()
        ticks.append(clock(device))
    assert handover
    handover.advance(block=True)
    times = [after - before for before, after in itertools.pairwise(ticks)][_WARMUP_STEPS:]
    return times[:steps], times[steps:], imports
