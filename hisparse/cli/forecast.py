"""What `hisparse plan --trace` prints."""

from hisparse.cli.output import print_report, printable
from hisparse.planner.forecast import LEAST_GAIN, Forecast, Load
from hisparse.units import format_bytes, format_tokens

_LIMITS = {"gpu": "the GPU pool", "host": "the host pool", "requests": "--max-requests"}


def print_forecast(forecast: Forecast, context: int, format_flags: str) -> None:
    misses = [
        (
            f"{option.hot_rows:,}",
            *(
                f"{rate:.2%}"
                for rate in (option.miss_rate.decayed, option.miss_rate.lru, option.miss_rate.belady)
            ),
            format_bytes(option.fetched_bytes_per_token),
        )
        for option in forecast.curve
    ]
    print()
    print_report("Misses", ("Hot rows", "Decayed (ours)", "LRU", "Belady", "Fetched per token"), misses, [])
    loads = [("resident", *_cells(forecast.resident), "-")]
    loads += [
        (f"{option.hot_rows:,}", *_cells(option.load), f"{option.pays_from_requests or 'never'}")
        for option in forecast.curve
    ]
    notes = [
        *_verdict(forecast, context, format_flags),
        *[_from_context(forecast)] * forecast.conclusive,
        "",
        *forecast.costs.sources,
        *(f"Extrapolated: {sentence}" for sentence in forecast.extrapolated),
        *(f"Assumed: {sentence}" for sentence in forecast.assumed),
    ]
    print_report(
        f"Predicted decode within {format_bytes(forecast.gpu_bytes)} of GPU cache",
        ("Hot rows", "Requests", "Fetch ms", "Step ms", "Tokens/s", "Link GB/s", "Pays from"),
        loads,
        map(printable, notes),
    )


def headline(forecast: Forecast, context: int) -> str:
    if not forecast.conclusive:
        return f"No verdict: {forecast.doubt}."
    if not forecast.pays:
        return "Offload does not pay."
    if forecast.speedup is None:
        return "Offload pays from the first request: none fits without it."
    start, untimed = forecast.best.pays_from_requests, forecast.costs.extrapolations
    reaches = "by extrapolation reaches" if untimed(forecast.best.load.requests, context) else "reaches"
    gain = f"{forecast.speedup:.2f}x the tokens/s"
    return f"Offload pays from {start:,} concurrent requests, and {reaches} {gain}."


def _from_context(forecast: Forecast) -> str:
    tokens = forecast.pays_from_tokens
    start = f"from a context of about {format_tokens(tokens)} tokens" if tokens else "at no context"
    return f"If misses and costs were these at every length, it would pay {start}."


def _verdict(forecast: Forecast, context: int, format_flags: str) -> list[str]:
    best, resident = forecast.best, forecast.resident
    verdict, limit = headline(forecast, context), _LIMITS[best.limited_by]
    if not forecast.conclusive:
        return [f"{verdict} The figures above are only a guess."]
    if forecast.pays:
        # Rounded up, so that the last request fits.
        gpu, host = (-(-size * 100 >> 30) / 100 for size in (forecast.gpu_bytes, best.host_pool_bytes))
        flags = f"--max-context {context} --gpu-gib {gpu:g} --hot-rows {best.hot_rows} --host-gib {host:.2f}"
        return [
            verdict,
            f"Recommended: {flags} --max-requests {best.load.requests}{format_flags}",
            f"That is as many requests as {limit} allows, at {best.load.step_ms:.1f} ms a token.",
        ]
    if max(option.load.requests for option in forecast.curve) <= resident.requests:
        return [f"{verdict} Within {limit}, no more requests run with it than without."]
    return [
        f"{verdict} At best it gives {forecast.speedup:.2f}x the tokens/s, "
        f"and less than {LEAST_GAIN}x is within the error of the costs."
    ]


def _cells(load: Load) -> list[str]:
    if not load.requests:
        return ["0", *"----"]
    return [
        f"{load.requests:,}",
        f"{load.fetch_ms:.2f}",
        f"{load.step_ms:.1f}",
        f"{load.tokens_per_second:,.0f}",
        f"{load.host_to_device_gb_per_second:.1f}",
    ]
