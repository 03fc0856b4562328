"""The costs that are assumed without others. scripts/fit_planner.py writes this file from docs/results."""

from hisparse.analysis.planner.fetch import FetchCost
from hisparse.analysis.planner.step import StepCost

DEVICE = "an NVIDIA H100 80GB HBM3"
MODEL = "deepseek-v4-flash"
FETCH = (
    FetchCost(top_k=512, row_bytes=584, latency_us=6.15, select_ns=0.519, link_gb_per_second=29.3),
    FetchCost(top_k=2048, row_bytes=656, latency_us=9.97, select_ns=0.4, link_gb_per_second=41.7),
    FetchCost(top_k=2048, row_bytes=2624, latency_us=10.2, select_ns=0.0644, link_gb_per_second=48.6),
)
STEP = StepCost(
    fixed_ms=11.0,
    doubling_ms=0.675,
    length_ms_per_gib=7.01,
    request_ms=0.0646,
    scan_ms_per_gib=0.466,
    overlap=0.16,
    exposed=0.44,
)
