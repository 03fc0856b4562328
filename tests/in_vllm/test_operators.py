"""The operator's tools against the real vLLM: the planner's commands, and the dashboard's readings."""

import json
import shlex

import pytest
from prometheus_client import REGISTRY
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats, SchedulerStats

from hisparse.bench.vllm.model import rank_config
from hisparse.layout.config import load_config
from hisparse.metrics.dashboard.watch import Watch
from hisparse_vllm.verdict import judge
from tests.in_vllm.engines import cpu_only
from tests.in_vllm.test_refusals import config_of

pytestmark = cpu_only
FLASH, PRO = "deepseek-v4-flash", "deepseek-v4-pro"


@pytest.fixture
def command(run, tmp_path):
    """What `plan` prints after `vllm serve`, for a folder with a config of the model's real dimensions."""

    def command(model, flags):
        values = rank_config() | load_config(model).values
        del values["hisparse_preset"]
        (tmp_path / "config.json").write_text(json.dumps(values | {"expert_dtype": "fp4"}))
        status, out, error = run("plan", tmp_path, "--trace", "sample", *flags.split())
        assert status == 0, error
        (line,) = (line for line in out.splitlines() if line.startswith("vllm serve "))
        return shlex.split(line)[2:]

    return command


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (FLASH, "--gpu h100 --data-parallel-size 8 --host-memory-gib 2000 --context 128K"),
        (FLASH, "--gpu h100 --tensor-parallel-size 4 --context 512K --speculative-tokens 1"),
        (FLASH, "--gpu b300 --gpu-gib 8 --host-gib 6.1 --context 1M --hot-rows 3000"),
        (PRO, "--gpu b200 --tensor-parallel-size 2 --data-parallel-size 4 --context 256K"),
    ],
)
def test_a_planned_command_passes_the_check_at_the_start(command, model, flags):
    arguments = command(model, flags)
    assert "--kv-transfer-config" in arguments and judge(arguments).command == []


def test_each_data_parallel_rank_has_a_card_with_its_mode_and_its_own_work(model):
    """vLLM's own logger and our connector make the metrics, from the statistics of one step of rank 1."""
    logger, clock = (
        PrometheusStatLogger(config_of(model, data_parallel_size=2, max_model_len=1024), [0, 1]),
        [0],
    )
    watch = Watch("v", REGISTRY.collect, lambda: clock[0])
    watch.poll()
    ours = {
        "hisparse_cache_hits_total": {"1": 30},
        "hisparse_cache_misses_total": {"1": 10},
        "hisparse_pool_capacity_bytes": {"gpu": 100, "host": 100},
        "hisparse_pool_used_bytes": {"gpu": 20, "host": 95},
    }
    step, clock[0] = IterationStats(), 2
    step.num_generation_tokens = 6
    logger.record(SchedulerStats(6, 3, kv_connector_stats=ours), step, engine_idx=1)
    watch.poll()
    idle, full = (card.summary for card in watch.cards())
    assert [
        (one.name, one.offload, one.values["generated_tokens"], one.values["miss_rate"])
        for one in (idle, full)
    ] == [
        ("v rank 0", "always", 0, None),
        ("v rank 1", "always", 3, 0.25),
    ]
    assert (idle.state, full.sentence) == ("idle", "The host pool is full, with 3 requests waiting.")
