"""The costs that are assumed without others: a fit to `bench swap` and `bench decode`."""

from hisparse.analysis.planner.fetch import FetchCost
from hisparse.analysis.planner.step import StepCost

DEVICE = "an H100 or H200 on PCIe 5 x16"
MODEL = "deepseek-v4-flash"
FETCH = (
    FetchCost(top_k=512, row_bytes=584, latency_us=6.79, select_ns=0.35, link_gb_per_second=27.3),
    FetchCost(top_k=2048, row_bytes=656, latency_us=10.3, select_ns=0.365, link_gb_per_second=41.7),
)
STEP = StepCost(
    fixed_ms=11.0,
    doubling_ms=0.675,
    length_ms_per_gib=7.01,
    request_ms=0.0646,
    scan_ms_per_gib=0.466,
    overlap=0.16,
    exposed=0.45,
)
