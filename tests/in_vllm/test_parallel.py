"""`vllm serve` on several CPU ranks. Each split rounds differently, so the oracle is split alike."""

import contextlib
import copy
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
from safetensors.torch import load_file, save_file

from hisparse.metrics.dashboard.remote import Remote
from hisparse.metrics.dashboard.watch import Watch
from tests.in_vllm import v32, v41
from tests.in_vllm.engines import HOST_PAGES, PROMPTS, cpu_only, drafting, offload
from tests.in_vllm.servers import Server
from tests.ports import free_port
from tests.support import random_tokens, wait_until

pytestmark = [cpu_only, pytest.mark.long]
POOL_BYTES = HOST_PAGES * 2 * 64 * 592
TWO_POOLS = {"host_pool_gib": 2 * POOL_BYTES / 2**30}
EXPERT_PARALLEL = {"data_parallel_size": 2, "enable_expert_parallel": True, "api_server_count": 1}
MISSES = "hisparse_cache_misses_total"
EVICTING = 2 * 513 + 2000  # More misses than the hot buffers have slots.


@contextlib.contextmanager
def serving(model, folder, connector, nodes=1, **options):
    """Each node's server. The first has the API."""
    place = "data_parallel_start_rank" if "data_parallel_size_local" in options else "node_rank"
    if place != "node_rank":
        options |= {"data_parallel_address": "127.0.0.1", "data_parallel_rpc_port": free_port()}
    elif nodes > 1:
        options |= {"nnodes": nodes, "master_addr": "127.0.0.1", "master_port": free_port()}
    folder = folder / str(len([*folder.iterdir()]))
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        servers = []
        for node in range(nodes):
            own = options | ({place: node, "headless": True} if node else {})
            servers.append(
                stack.enter_context(
                    contextlib.closing(Server(model, folder / f"{node}.log", connector, **own))
                )
            )
        wait_until(servers[0].is_up, 900)
        yield servers


def two_turns(server):
    """The second resumes from a page edge inside the first's reply, which only the host pool remembers."""
    first = server.reply("long")
    return first, server.complete(PROMPTS["long"] + [token for token, _ in first])["choices"]


def pools(server):
    """The shared host pool of each worker that has one, by process id."""
    found = {}
    for process in psutil.Process(server.process.pid).children(recursive=True):
        maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        if inodes := [line.split()[4] for line in maps if "hisparse-host" in line]:
            found[process.pid] = inodes[0]
    return found


def assert_ends_cleanly_after(kill, server):
    workers = psutil.Process(server.process.pid).children(recursive=True)
    mapped = {Path(region.path) for worker in workers for region in worker.memory_maps()}
    shared = mapped & set(Path("/dev/shm").iterdir())  # The rest is other servers'.
    assert shared and not [*Path("/dev/shm").glob("*hisparse*")]
    kill()
    with contextlib.suppress(AssertionError, requests.RequestException):
        server.complete(PROMPTS["tiny"])
    server.process.wait(600)
    assert not psutil.wait_procs(workers, 120)[1]  # A pool has no name, so it has gone with them.
    assert not [path for path in shared if path.exists()]
    assert "EngineDeadError" in server.log.read_text()


def test_data_and_expert_parallel_ranks_have_their_own_pools_and_ports(model, tmp_path):
    options = EXPERT_PARALLEL.copy()

    def replies(server):
        alone = server.reply("long", engine=0)  # The other rank runs dummy steps, then joins with its own.
        with ThreadPoolExecutor() as pool:
            both = [
                pool.submit(server.reply, name, engine=rank) for rank, name in enumerate(["edge", "whole"])
            ]
            return [alone, *(future.result() for future in both)]

    with serving(model, tmp_path, None, **options) as (server,):
        stock = replies(server)
    port = free_port()
    connector = offload(transfer={"port": port, "chunk_bytes": 1 << 18}, explain=True, **TWO_POOLS)
    with serving(model, tmp_path, connector, **options) as (server,):
        assert replies(server) == stock
        for engine in "01":
            assert server.metric("hisparse_pool_capacity_bytes", pool="host", engine=engine) == POOL_BYTES
            wait_until(lambda own=engine: server.metric(MISSES, engine=own) > EVICTING)
        watch = Watch("vllm", remote := Remote(server.url))
        watch.poll(), watch.poll()
        assert [(card.name, card.state) for card, _ in watch.cards()] == [
            (f"vllm rank {rank}", "idle") for rank in "01"
        ]
        for rank, names in (("0", ["edge", "long"]), ("1", ["whole"])):
            wait_until(lambda own=rank: not remote.requests(own).unfinished)
            reports = remote.requests(rank).requests
            assert [report.prompt_tokens for report in reports] == [len(PROMPTS[name]) for name in names]
        offers = [server.prefill(PROMPTS["short"], engine=rank) for rank in range(2)]
        assert [offer["hisparse_tickets"][0]["port"] for offer in offers] == [port, port + 1]
        workers = [
            p
            for p in psutil.Process(server.process.pid).children(True)
            if "EngineCore" in p.name() + str(p.cmdline())
        ]
        assert_ends_cleanly_after(lambda: os.kill(workers[-1].pid, signal.SIGKILL), server)


def test_data_parallel_ranks_that_are_each_split_by_tensor(model, tmp_path):
    options = {
        "data_parallel_size": 2,
        "tensor_parallel_size": 2,
        "enable_expert_parallel": True,
        "api_server_count": 1,
    }
    with serving(model, tmp_path, None, **options) as (server,):
        stock = server.reply("long", engine=1)
    with serving(model, tmp_path, offload(**TWO_POOLS), **options) as (server,):
        assert server.reply("long", engine=1) == stock
        assert len(pools(server)) == 4 and len(set(pools(server).values())) == 2
        wait_until(lambda: server.metric(MISSES, engine="1") > EVICTING)
        assert server.metric(MISSES, engine="0") == 0
        assert_ends_cleanly_after(lambda: os.kill(max(pools(server)), signal.SIGKILL), server)


def test_data_parallel_ranks_on_two_nodes_each_have_their_node_s_budget(model, tmp_path):
    options = {"data_parallel_size": 2, "enable_expert_parallel": True, "data_parallel_size_local": 1}
    with serving(model, tmp_path, None, nodes=2, **options) as (server, _):
        stock = [server.reply("long", engine=rank) for rank in range(2)]
    with serving(model, tmp_path, offload(), nodes=2, **options) as (server, _):
        assert [server.reply("long", engine=rank) for rank in range(2)] == stock
        for engine in "01":
            assert server.metric("hisparse_pool_capacity_bytes", pool="host", engine=engine) == POOL_BYTES
            wait_until(lambda own=engine: server.metric(MISSES, engine=own) > EVICTING)


def test_a_stage_of_two_ranks_on_each_of_two_nodes(model, tmp_path, monkeypatch):
    monkeypatch.setenv("RANKS_ON_A_NODE", "2")
    options = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with serving(model, tmp_path, None, nodes=2, **options) as (server, _):
        stock = server.reply("long")
    with serving(model, tmp_path, offload(), nodes=2, **options) as nodes:
        assert nodes[0].reply("long") == stock
        assert [(len(own), len(set(own.values()))) for own in map(pools, nodes)] == [(2, 1)] * 2
        assert nodes[0].metric("hisparse_pool_capacity_bytes", pool="host") == 2 * POOL_BYTES
        for layer in "13":  # One in each stage.
            wait_until(lambda own=layer: nodes[0].metric(MISSES, layer=own) > EVICTING // 2)


def test_two_nodes_have_a_pool_each_and_the_loss_of_one_ends_the_server(model, tmp_path):
    with serving(model, tmp_path, None, nodes=2, tensor_parallel_size=2) as (server, _):
        stock = two_turns(server)
    with serving(model, tmp_path, offload(remember=True), nodes=2, tensor_parallel_size=2) as (server, other):
        assert two_turns(server) == stock
        wait_until(lambda: server.metric("hisparse_resumes_total"))
        assert not pools(server) and not pools(other)
        wait_until(lambda: server.metric(MISSES) > 2 * EVICTING)
        assert_ends_cleanly_after(other.close, server)


def test_pipeline_stages_offload_their_own_layers(model, tmp_path):
    def replies(server):
        with ThreadPoolExecutor() as pool:
            return [two_turns(server), *pool.map(server.reply, ["edge", "other", "short"])]

    with serving(model, tmp_path, None, pipeline_parallel_size=2) as (server,):
        stock = replies(server)
    with serving(model, tmp_path, offload(explain=True, remember=True), pipeline_parallel_size=2) as (
        server,
    ):
        assert replies(server) == stock
        wait_until(lambda: server.metric("hisparse_resumes_total"))
        report = server.explained(server.complete(PROMPTS["short"]))
        assert report["fetched_rows"] == 2 * 62  # Each of the prompt's rows once, in each stage.
        for layer in "13":
            wait_until(lambda own=layer: server.metric(MISSES, layer=own) > EVICTING)


@pytest.mark.parametrize(
    ("method", "ranks"),
    [
        ("mtp", EXPERT_PARALLEL),
        ("mtp", {"tensor_parallel_size": 2}),
        ("mtp", {"pipeline_parallel_size": 2}),
        ("dspark", EXPERT_PARALLEL),
    ],
    ids=["data", "tensor", "pipeline", "dspark"],
)
def test_drafts_on_several_ranks(model, tmp_path, method, ranks):
    options, prompt = ranks | drafting(method, 1), random_tokens(6000, 9)
    with serving(model, tmp_path, None, **options) as (server,):
        stock = server.complete(prompt, max_tokens=24)["choices"]
    with serving(model, tmp_path, offload(hot_rows=2 * 513, **TWO_POOLS), **options) as (server,):
        assert server.complete(prompt, max_tokens=24)["choices"] == stock
        wait_until(lambda: server.metric(MISSES) > 2 * 513 + EVICTING)
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 3


@pytest.mark.parametrize(
    "ranks",
    [{"data_parallel_size": 2, "api_server_count": 1}, {"tensor_parallel_size": 2}],
    ids=["data", "tensor"],
)
@pytest.mark.parametrize(("family", "own"), [(v32, {}), (v41, v41.TEXT_ONLY)], ids=["glm", "v4.1"])
def test_other_families_on_several_ranks(model, tmp_path, monkeypatch, ranks, family, own):
    monkeypatch.setenv("VLLM_RESIDUAL_SP_MIN_TOKENS", "512")  # From so many, GLM's ranks split the residual.
    other, options = family.write_for_servers(tmp_path, model), ranks | v32.OPTIONS | own
    with serving(other, tmp_path, None, attention_config={"sparse_mla_shard_q": False}, **options) as (
        server,
    ):
        stock = [server.reply(name, engine=0) for name in ("long", "branch")]
    with serving(other, tmp_path, offload(verify_rows=0.01, **v32.KEYS), **options) as (server,):
        assert [server.reply(name, engine=0) for name in ("long", "branch")] == stock
        wait_until(lambda: server.metric(MISSES) > 2 * 513 + EVICTING)
        assert server.metric("hisparse_wrong_rows_total") == 0


def test_two_servers_under_kv_both_behind_a_real_router(model, stock, tmp_path):
    port = free_port()
    command = [shutil.which("vllm-router", path=Path(sys.executable).parent), "--vllm-pd-disaggregation"]
    command += [
        "--host=127.0.0.1",
        f"--port={port}",
        "--prometheus-host=127.0.0.1",
        f"--prometheus-port={free_port()}",
    ]
    with (
        serving(model, tmp_path, offload()) as (prefill,),
        serving(model, tmp_path, offload()) as (decode,),
        subprocess.Popen([*command, "--prefill", prefill.url, "--decode", decode.url]) as router,
    ):
        front = copy.copy(decode)
        front.url, front.process = f"http://127.0.0.1:{port}", router
        try:
            wait_until(front.is_up, 300)
            # The router parses numbers and prints them again, to within a bit of a double.
            assert np.array_equal(np.float32(front.reply("whole")), np.float32(stock["whole"]))
        finally:
            router.kill()
        wait_until(lambda: decode.metric("hisparse_transfer_bytes_total", direction="received") > 12 * 75_776)
        assert (
            prefill.reply("short", decode.prefill(PROMPTS["short"])) == stock["short"]
        )  # And the other way.
        wait_until(lambda: prefill.metric("hisparse_transfer_bytes_total", direction="received"))
        assert not any(server.metric("hisparse_transfer_failures_total") for server in (prefill, decode))
        wait_until(lambda: prefill.is_empty() and decode.is_empty())


def write_one_sided(model, folder):
    """Of each matrix whose products two ranks add up, one rank's half is zero. So a split changes no bit."""
    shutil.copytree(model, folder)
    for path in folder.glob("*.safetensors"):
        weights = load_file(path)
        for name, weight in weights.items():
            if name.startswith("layers.") and name.endswith(("wo_b.weight", "w2.weight")):
                weight.chunk(2, 1)[int(name.split(".")[1]) // 2].zero_()
        save_file({name: weight.clone() for name, weight in weights.items()}, path)
    return str(folder)


def test_prefill_and_decode_servers_of_one_and_two_ranks_feed_each_other(model, tmp_path):
    model, ring = write_one_sided(model, tmp_path / "model"), {"chunk_bytes": 1 << 18}
    with serving(model, tmp_path, None) as (server,):
        stock = {name: server.reply(name) for name in ("whole", "other")}
    with (
        serving(model, tmp_path, offload(transfer=ring | {"decode_ranks": 2})) as (one,),
        serving(model, tmp_path, offload(transfer=ring), tensor_parallel_size=2) as (two,),
    ):
        assert two.reply("whole", one.prefill(PROMPTS["whole"])) == stock["whole"]
        wait_until(lambda: two.metric(MISSES) > EVICTING)
        assert two.metric("hisparse_transfer_bytes_total", direction="received") > 12 * (75_776 + 2 * 19_008)
        assert two.metric("hisparse_host_to_device_bytes_total", path="prefill") == 0
        assert one.reply("other", two.prefill(PROMPTS["other"])) == stock["other"]
        wait_until(lambda: one.metric("hisparse_transfer_bytes_total", direction="received") > 4 * 75_776)
        assert not any(server.metric("hisparse_transfer_failures_total") for server in (one, two))
        wait_until(lambda: one.is_empty() and two.is_empty())


def test_pipelined_servers_hand_over_stage_by_stage(model, stock, tmp_path):
    options, ring = {"pipeline_parallel_size": 2}, {"chunk_bytes": 1 << 18}
    with (
        serving(model, tmp_path, offload("kv_producer", transfer=ring), **options) as (prefill,),
        serving(model, tmp_path, offload("kv_consumer", transfer=ring), **options) as (decode,),
    ):
        assert decode.reply("whole", prefill.prefill(PROMPTS["whole"])) == stock["whole"]
        wait_until(lambda: decode.metric(MISSES) > EVICTING)
        assert decode.metric("hisparse_host_to_device_bytes_total", path="prefill") == 0
        wait_until(lambda: prefill.is_empty() and decode.is_empty())
