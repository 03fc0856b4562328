"""Chooses the constants of the default eviction policy on two built-in traces, and reports them on the third.

Counts are exact here. The kernel keeps their logarithms in 16 bits, with a decay of 0.98 and a weight of 12.
It also shows what hot buffers of unequal sizes would gain, which the cache does not have.
"""

import functools
import itertools

import numpy as np
import typer

from hisparse.traces.trace import Trace, load_trace

TRACES, HOT_ROWS, WARM_UP_STEPS = ("code", "legal", "manual"), 1024, 64
CONSTANTS = list(itertools.product((0.94, 0.96, 0.98, 0.99), (8, 12, 16)))
SIZES = range(576, 2049, 64)


def miss_rates(trace: Trace, hot_rows: int, decay: float, weight: float) -> np.ndarray:
    """Of each layer. A row is worth the step of its last selection, plus `weight` x log(its count then)."""
    _, layers, _ = trace.topk.shape
    layer, counts = np.arange(layers)[:, None], np.zeros((layers, trace.rows[-1]))
    worth, missed = np.full(counts.shape, -np.inf), []
    for step, selected in enumerate(trace.topk):
        worth[:, trace.rows[max(step - 1, 0)] : trace.rows[step]] = step - 1  # A new row enters the buffer.
        missed.append(np.isinf(worth[layer, selected]).mean(1))
        counts *= decay
        counts[layer, selected] += 1
        worth[layer, selected] = np.inf
        worth[layer, np.argpartition(-worth, hot_rows)[:, hot_rows:]] = -np.inf
        worth[layer, selected] = step + weight * np.log(counts[layer, selected])
    return np.mean(missed[WARM_UP_STEPS:], 0)


def divide(rates: np.ndarray) -> np.ndarray:
    """From rates by size and layer, each layer's place in `SIZES`. Rows go where they save most misses."""
    layer = np.arange(rates.shape[1])
    saved, places = -np.diff(rates, axis=0, append=np.inf), np.zeros_like(layer)
    for _ in range(len(layer) * SIZES.index(HOT_ROWS)):
        places[saved[places, layer].argmax()] += 1
    return places


def main() -> None:
    traces = [load_trace(name) for name in TRACES]
    rates = np.array([[miss_rates(trace, HOT_ROWS, *pair).mean() for pair in CONSTANTS] for trace in traces])

    @functools.cache
    def sweep(*pair: float) -> np.ndarray:
        return np.array([[miss_rates(trace, size, *pair) for size in SIZES] for trace in traces])

    for number, name in enumerate(TRACES):
        decay, weight = CONSTANTS[best := (rates.sum(0) - rates[number]).argmin()]
        by_size = sweep(decay, weight)
        places = divide(by_size.sum(0) - by_size[number])
        print(
            f"{name}: the others choose a decay of {decay} and a weight of {weight}, which miss "
            f"{rates[number, best]:.2%}; with their sizes for each layer, "
            f"{by_size[number, places, np.arange(len(places))].mean():.2%}"
        )


if __name__ == "__main__":
    typer.run(main)
