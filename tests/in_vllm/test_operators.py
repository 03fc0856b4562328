"""The operator's tools against the real vLLM: the planner's commands, and the dashboard's readings."""

import json
import shlex
import sys
import sysconfig
from contextlib import closing

import pytest
from prometheus_client import REGISTRY
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats, SchedulerStats

from hisparse.bench.vllm.model import rank_config
from hisparse.layout.config import load_config
from hisparse.metrics.dashboard.watch import Watch
from hisparse_vllm.verdict import judge
from tests.in_vllm.engines import NEW_TOKENS, PROMPTS, cpu_only, offload
from tests.in_vllm.servers import Server
from tests.in_vllm.test_refusals import config_of
from tests.ports import free_port
from tests.programs import browse, program, rows
from tests.servers import Process
from tests.support import ROOT, wait_until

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


@pytest.fixture
def browser():
    """Borrows playwright from the core's environment, last on the path and only for this import."""
    program("chromium")
    packages = sysconfig.get_path("purelib", "venv", {"base": ROOT / ".venv"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, packages])
        pytest.importorskip("playwright.sync_api", reason=f"needs playwright in {packages}: scripts/setup.sh")
    return browse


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


@pytest.mark.long
def test_a_browser_shows_a_live_vllms_card_and_explains_its_request(browser, model, tmp_path):
    port = free_port()
    with closing(Server(model, tmp_path / "vllm.log", offload(explain=True))) as server:
        command = [sys.executable, "-m", "hisparse", "dashboard", server.url, "--port", port]
        with Process(command, port, tmp_path / "dashboard.log") as dashboard:
            wait_until(lambda: server.is_up() and "/dashboard" in dashboard.log.read_text(), 600)
            with browser(dashboard.url) as (page, problems):
                page.locator('.worker[data-state="idle"]').wait_for()
                card = [page.locator(f".worker .{part}").text_content() for part in ("about", "offload")]
                assert card == ["vLLM · v4", "offload always"] and rows(page) == []

                reply = server.complete(PROMPTS["short"])
                (row,) = wait_until(lambda: [row for row in rows(page) if row["state"] == "length"])
                assert page.locator("#requests h3").inner_text().startswith("Requests: 0 unfinished")
                assert reply["id"] in row["request"] and page.locator("#requests").is_visible()
                counts = [int(row[name]) for name in ("prompt", "reused", "generated", "misses")]
                assert counts[:3] == [len(PROMPTS["short"]), 0, NEW_TOKENS]
                wait_until(lambda: 0 < counts[3] == server.metric("hisparse_cache_misses_total"))
                phases = ("queue", "import", "prefill", "decode", "preempted", "resume")
                timed = [name for name in phases if row[name] != "\N{EN DASH}"]
                assert timed == ["queue", "prefill", "decode"]
                assert problems == []
