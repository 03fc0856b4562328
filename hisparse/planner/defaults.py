"""The costs that are assumed without others. scripts/fit_planner.py writes this file from docs/results."""

from hisparse.planner.fetch import FetchCost
from hisparse.planner.step import StepCost

DEVICE = "an NVIDIA H100 80GB HBM3"
MODEL = "deepseek-v4-flash"
FETCH = (
    FetchCost(top_k=512, row_bytes=584, latency_us=5.65, select_ns=0.432, link_gb_per_second=29.2),
    FetchCost(top_k=2048, row_bytes=656, latency_us=9.62, select_ns=0.386, link_gb_per_second=43.2),
    FetchCost(top_k=2048, row_bytes=2624, latency_us=9.76, select_ns=0.0189, link_gb_per_second=49.2),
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
