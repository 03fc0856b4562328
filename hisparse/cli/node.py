"""What `hisparse plan --gpu` prints."""

import shlex

from hisparse.cli.output import print_report, printable
from hisparse.planner.node.plan import LEAST_NODE_GAIN, NodePlan
from hisparse.planner.node.sides import Side
from hisparse.units import format_bytes

_SPEED_ERROR = 0.25  # Of a prediction of tokens per second.
_LIMITS = {
    "gpu": "GPU memory",
    "host": "host memory",
    "latency": "time per token",
    "prefixes": "room for prefixes",
    "requests": "demand",
    "sequences": "--max-num-seqs",
}


def print_node(plan: NodePlan) -> None:
    node, stock, offloaded = plan.node, _column(plan.stock), _column(plan.offloaded)
    rows = [(name, stock.get(name, "-"), offloaded.get(name, "-")) for name in offloaded | stock]
    if plan.service.speculative_tokens:
        rows.append(
            ("Drafts per step", str(plan.stock.speculative_tokens), str(plan.offloaded.speculative_tokens))
        )
    notes = [
        f"Each GPU holds {format_bytes(plan.weights_bytes)} of weights and {format_bytes(plan.cache_bytes)} "
        f"of cache. Offload is planned with a host pool of {format_bytes(plan.host_pool_bytes)}, "
        f"and its {plan.hot_rows:,} hot rows miss {plan.miss_rate:.1%}.",
        _verdict(plan),
        "",
        shlex.join(["vllm", "serve", *plan.arguments]),
        "",
        f"Fitted: {plan.fitted}",
        *(f"Extrapolated: {sentence}" for sentence in plan.extrapolated),
        *(f"Assumed: {sentence}" for sentence in plan.assumed),
    ]
    title = (
        f"{plan.model} in vLLM on {node.gpus} x {node.gpu.name}: requests of up to {plan.context:,} tokens"
    )
    print_report(title, ("Predicted for the node", "Stock", "Offloaded"), rows, map(printable, notes))


def _column(side: Side) -> dict[str, str]:
    cells = {"Requests at once": f"{side.requests:,}", "Limited by": _LIMITS[side.limited_by]}
    if side.requests:
        cells["Time per token"] = f"{side.ms_per_token:,.0f} ms"
        cells["Output tokens per second"] = f"{float(f'{side.tokens_per_second:.2g}'):,.0f}"
    if side.requests_per_second:
        cells["Requests per second"] = f"{float(f'{side.requests_per_second:.2g}'):,g}"
        cells["Prompt tokens reused"] = f"{side.reused_share:.0%}"
    return cells


def _verdict(plan: NodePlan) -> str:
    if plan.speedup is None:
        return f"Offload: without it no request runs, for {_LIMITS[plan.stock.limited_by]}."
    gain = f"about {plan.speedup:.{1 if plan.pays else 2}f}x the tokens per second"
    is_close = abs(plan.speedup - 1) < _SPEED_ERROR
    advice = " That is too close to be sure: compare both with hisparse bench vllm." * is_close
    if plan.pays and plan.extrapolated:
        return f"Offload probably pays: by extrapolation it gives {gain}.{advice}"
    if plan.pays:
        return f"Offload{' probably' * is_close} pays: it gives {gain}.{advice}"
    if plan.offloaded.requests <= plan.stock.requests and plan.offloaded.limited_by != "prefixes":
        limit = _LIMITS[plan.offloaded.limited_by]
        return f"Do not offload: with it no more requests run, since {limit} is the limit."
    gives = f"{'by extrapolation ' * bool(plan.extrapolated)}it gives {gain}"
    return f"Do not offload: {gives}, and under {LEAST_NODE_GAIN}x is within the error of the costs.{advice}"
