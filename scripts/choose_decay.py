"""Chooses the decay of the default eviction policy on two built-in traces, and reports it on the third.

Counts are exact here; the kernel keeps their logarithms in 16 bits, and decays them by about 0.94.
"""

import numpy as np
import typer

from hisparse.traces.trace import Trace, load_trace

TRACES, HOT_ROWS, WARM_UP_STEPS = ("code", "legal", "manual"), 1024, 64
DECAYS = (0.88, 0.90, 0.92, 0.94, 0.96, 0.98)


def miss_rate(trace: Trace, decay: float) -> float:
    _, layers, _ = trace.topk.shape
    layer, counts = np.arange(layers)[:, None], np.zeros((layers, trace.rows[-1]))
    hot, missed = np.zeros(counts.shape, bool), []
    for step, selected in enumerate(trace.topk):
        hot[:, trace.rows[max(step - 1, 0)] : trace.rows[step]] = True  # A new row enters the buffer.
        missed.append(1 - hot[layer, selected].mean())
        counts *= decay
        counts[layer, selected] += 1
        worth = np.where(hot, counts, -1)
        worth[layer, selected], hot[layer, selected] = np.inf, True
        hot[layer, np.argpartition(-worth, HOT_ROWS)[:, HOT_ROWS:]] = False
    return float(np.mean(missed[WARM_UP_STEPS:]))


def main() -> None:
    rates = np.array([[miss_rate(load_trace(name), decay) for decay in DECAYS] for name in TRACES])
    for name, own in zip(TRACES, rates, strict=True):
        best = (rates.sum(0) - own).argmin()
        print(f"{name}: the others choose {DECAYS[best]:.2f}, which misses {own[best]:.2%}")


if __name__ == "__main__":
    typer.run(main)
