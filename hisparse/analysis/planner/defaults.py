"""The costs that are assumed without others: the fit to docs/results/swap.json and decode.json."""

from hisparse.analysis.planner.fetch import FetchCost
from hisparse.analysis.planner.step import StepCost

DEVICE = "an H100 on PCIe 5 x16"
MODEL = "deepseek-v4-flash"
FETCH = (
    FetchCost(top_k=512, row_bytes=584, latency_us=6.2, select_ns=0.575, link_gb_per_second=29.0),
    FetchCost(top_k=2048, row_bytes=656, latency_us=10.2, select_ns=0.437, link_gb_per_second=41.9),
    FetchCost(top_k=2048, row_bytes=2624, latency_us=11.0, select_ns=0.0495, link_gb_per_second=47.7),
)
STEP = StepCost(
    fixed_ms=11.0,
    doubling_ms=0.675,
    length_ms_per_gib=7.01,
    request_ms=0.0646,
    scan_ms_per_gib=0.466,
    overlap=0.16,
    exposed=0.43,
)
