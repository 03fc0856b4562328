"""The table of `hisparse bench vllm --workload`."""

import shlex

from hisparse.cli.output import print_report, printable
from hisparse.results.turns import Served, TurnResult
from hisparse.units import format_bytes


def print_turns(result: TurnResult) -> None:
    settings, ours = result.settings, result.offloaded
    named = {"stock": result.stock, "stock, offload": result.stock_offload, "hisparse": ours}
    sides = {name: side for name, side in named.items() if side}
    gains = [
        f"{ours.served.turns_per_second / side.served.turns_per_second:.2f}x {name}"
        for name, side in (("stock's", result.stock), ("its offload's", result.stock_offload))
        if side
    ]
    notes = [
        f"Turns per second are {' and '.join(gains)}.",
        f"Figures are of the turns, out of {result.turns:,}, that ended within {settings.seconds:g} s. "
        "Times are medians. Ideal is the reuse of a cache that forgot nothing.",
        f"The GPU's pool has {' / '.join(format_bytes(side.pool_bytes) for side in sides.values())}, "
        f"and the host's {format_bytes(int((settings.host_bytes or 0) * result.scale))}.",
        f"Preemptions: {' / '.join(str(side.preemptions) for side in sides.values())}. The longest step: "
        f"{' / '.join(f'{side.served.longest_step_seconds:.2f}' for side in sides.values())} s.",
        f"All sides ran with the defaults of vllm serve, and {shlex.join(result.flags)}",
    ]
    if result.scale < 1:
        notes.insert(
            1,
            f"The model is cut to {settings.layers} layers, so both budgets and the workload's times are "
            f"scaled to {result.scale:.1%}. The CPU's work for a step is not, and weighs more.",
        )
    print_report(
        f"{settings.workload or f'Traffic from seed {settings.seed}'} "
        f"in vLLM {result.vllm_version} on {ours.device}",
        ("", "Turns", "Turns/s", "First, s", "ms/token", "Reused", "Ideal"),
        [(name, *_cells(side.served)) for name, side in sides.items()],
        map(printable, filter(None, [result.stock_offload_failure, *notes])),
    )


def _cells(served: Served) -> tuple[str, ...]:
    return (
        f"{served.turns:,}",
        f"{served.turns_per_second:.2f}",
        f"{served.first_token.median / 1e6:.3f}",
        f"{served.per_token.median / 1000:.1f}" if served.per_token else "-",
        f"{served.reused:.1%}",
        f"{served.ideal_reuse:.1%}",
    )
