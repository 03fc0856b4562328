"""The costs that are assumed without others. scripts/fit_planner.py writes this file from docs/results."""

from hisparse.planner.fetch import FetchCost
from hisparse.planner.node.costs import VllmCosts
from hisparse.planner.step import StepCost

DEVICE = "an NVIDIA H100 80GB HBM3"
MODEL = "deepseek-v4-flash"
FETCH = (
    FetchCost(top_k=512, row_bytes=584, latency_us=5.64, select_ns=0.431, link_gb_per_second=29.3),
    FetchCost(top_k=2048, row_bytes=656, latency_us=9.65, select_ns=0.387, link_gb_per_second=43.1),
    FetchCost(top_k=2048, row_bytes=2624, latency_us=10.0, select_ns=0.0274, link_gb_per_second=49.5),
)
STEP = StepCost(
    fixed_ms=11.0,
    doubling_ms=0.676,
    length_ms_per_gib=6.67,
    request_ms=0.0627,
    scan_ms_per_gib=0.467,
    overlap=0.15,
    exposed=0.3,
)
MOST_REQUESTS = 447  # That were timed in a step.
CONTEXTS = [32768, 131072, 524288]
VLLM = VllmCosts(
    layer_ms=0.111,
    read_ms_per_gib=0.361,
    ms_per_giga_parameter=0.00483,
    missed_ms_per_gib=36.8,
    prefill_ms_per_giga_parameter=0.00471,
    spilled_prefill_factor=1.04,
    reserve_gib=14.2,
    gpu="h100",
    most_requests=394,
    least_tokens=32768,
    most_tokens=524288,
)
