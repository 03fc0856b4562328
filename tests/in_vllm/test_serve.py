"""`vllm serve`: a prefill server and a decode server on loopback, with real NIXL between them."""

import contextlib
import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from hisparse.traces.trace import load_trace
from tests.in_vllm.engines import (
    HOST_PAGES,
    NEW_TOKENS,
    ON_GPU,
    PROMPTS,
    cpu_only,
    offload,
)
from tests.in_vllm.servers import VLLM, Server
from tests.support import is_frozen, wait_until

CACHED = "vllm:prompt_tokens_cached_by_source_total"


@pytest.fixture(scope="module")
def servers(model, tmp_path_factory):
    logs, transfer = (
        tmp_path_factory.mktemp("servers"),
        {"chunk_bytes": 1 << 18, "allowed_peers": ["127.0.0.1"]},
    )
    record = {"folder": str(logs), "requests": 1, "steps": 6}
    decoder = offload("kv_consumer", transfer=transfer, record=record, explain=True, remember=True) | {
        "kv_load_failure_policy": "recompute"
    }
    with (
        contextlib.closing(
            Server(model, logs / "prefill", offload("kv_producer", transfer=transfer, verify_rows=0.1))
        ) as prefill,
        contextlib.closing(Server(model, logs / "decode", decoder)) as decode,
    ):
        wait_until(lambda: prefill.is_up() and decode.is_up(), 600)
        yield prefill, decode


def test_one_server_gives_the_stock_reply_and_counts_its_reads(servers, stock):
    server = servers[0]
    assert 'fault="checksum"' in requests.get(f"{server.url}/metrics", timeout=60).text  # Before any failure.
    assert server.reply("whole") == stock["whole"]

    def reads():
        return sum(server.metric(f"hisparse_cache_{kind}_total", layer="3") for kind in ("hits", "misses"))

    wait_until(lambda: reads() >= NEW_TOKENS * 512)
    misses = server.metric("hisparse_cache_misses_total")
    assert reads() == NEW_TOKENS * 512 and misses > 2 * 513 + 2000
    assert server.metric("hisparse_host_to_device_bytes_total", path="decode") == misses * 584
    assert server.metric("hisparse_verified_rows_total") > 2 * NEW_TOKENS * 50
    assert "hisparse_wrong_rows_total{" in requests.get(f"{server.url}/metrics", timeout=60).text
    assert server.metric("hisparse_wrong_rows_total") == 0
    assert server.metric("hisparse_pool_capacity_bytes", pool="host") == HOST_PAGES * 2 * 64 * 592


def test_the_decoder_imports_a_prompt_and_gives_the_stock_reply(servers, stock):
    prefill, decode = servers
    assert decode.reply("whole", prefill.prefill(PROMPTS["whole"])) == stock["whole"]
    # Twelve pages in host memory and their blocks, and the windows.
    assert decode.metric("hisparse_transfer_bytes_total") > 12 * (75_776 + 19_008)
    wait_until(lambda: decode.metric("hisparse_cache_misses_total") > 2 * 513 + 2000)
    assert decode.metric("hisparse_host_to_device_bytes_total", path="prefill") == 0
    wait_until(lambda: prefill.is_empty() and decode.is_empty())


def test_an_imported_request_is_explained(servers):
    prefill, decode = servers
    params, misses = prefill.prefill(PROMPTS["short"]), decode.metric("hisparse_cache_misses_total")
    began, reply = time.time(), decode.complete(PROMPTS["short"], params)
    took, report = time.time() - began, decode.explained(reply)
    assert [report[name] for name in ("state", "prompt_tokens", "cached_tokens", "generated_tokens")] == [
        "length", 250, 249, NEW_TOKENS,
    ]  # fmt: skip
    assert {phase for phase, spent in report["seconds"].items() if spent} == {
        "queue",
        "import",
        "prefill",
        "decode",
    }
    assert began < report["arrived"] and sum(report["seconds"].values()) < took
    assert report["fetched_rows"] == 2 * 62  # Each imported row of two layers, once.
    wait_until(lambda: decode.metric("hisparse_cache_misses_total") == misses + report["fetched_rows"])
    assert f"{report['id']}' choice 0 ended: length queue_seconds=" in decode.log.read_text()


def test_a_server_records_the_selections_of_a_request(servers):
    decode = servers[1]
    decode.complete(PROMPTS["whole"], servers[0].prefill(PROMPTS["whole"]))
    (path,) = decode.log.parent.glob("*.npz")
    trace = load_trace(path)  # Which refuses a row that is repeated, or does not exist yet.
    assert trace.topk.shape == (6, 2, 512) and trace.topk.min() >= 0 and not trace.ranked
    assert trace.rows.tolist() == [(len(PROMPTS["whole"]) + step) // 4 for step in range(6)]
    assert len({frozenset(rows) for step in trace.topk.tolist() for rows in step}) == 12


@pytest.mark.long
def test_the_decoder_imports_only_what_it_lacks(servers, stock):
    """vLLM holds a prefix only if its import ends on a page edge. The host pool lends any.

    The prefixes are two whole chunks, since CUDA's bits depend on where a prompt is cut.
    """
    prefill, decode = servers

    def imported(tokens, salt):
        """The bytes that moved, the tokens that the host pool gave, and the reply."""
        counters = ("hisparse_transfer_bytes_total", {}), (CACHED, {"source": "host"})
        prompt, before = PROMPTS["whole"][:tokens], [decode.metric(name, **own) for name, own in counters]
        reply = decode.complete(prompt, prefill.prefill(prompt, cache_salt=salt), cache_salt=salt)
        wait_until(lambda: prefill.is_empty() and decode.is_empty())
        moved, lent = (decode.metric(n, **own) - old for (n, own), old in zip(counters, before, strict=True))
        return moved, lent, reply["choices"][0]["logprobs"]["token_logprobs"]

    whole, _, reply = imported(3073, "nothing held")
    assert reply == [logprob for _, logprob in stock["whole"]]
    for salt, head, lent in (("on the GPU", 2049, 0), ("on the host", 2248, 2048)):
        imported(head, salt)
        conversations = decode.metric("hisparse_remembered_conversations")
        assert imported(3073, salt) == (whole - 8 * (75_776 + 20_736), lent, reply)
        assert decode.metric("hisparse_remembered_conversations") == conversations > 0
    assert decode.metric("hisparse_resumes_total") and decode.metric("hisparse_resume_seconds_total")
    assert decode.metric("hisparse_remembered_bytes") > 8 * 75_776
    assert decode.reply("tiny", prefill.prefill(PROMPTS["tiny"])) == stock["tiny"]


@cpu_only
def test_a_prompt_whose_oldest_window_block_is_freed_as_it_ends(servers):
    """After 191 tokens vLLM drops a block that the 191st, which the decoder repeats, still reads."""
    prefill, decode = servers
    prompt = PROMPTS["other"][:191]
    params, alone = prefill.prefill(prompt), prefill.complete(prompt, max_tokens=2)
    assert decode.complete(prompt, params, max_tokens=2)["choices"] == alone["choices"]


def test_a_bad_ticket_ends_in_a_local_prefill(servers, stock):
    prefill, decode = servers
    for_another = prefill.prefill(PROMPTS["short"][::-1])
    failures = decode.metric("hisparse_transfer_failures_total")
    assert decode.reply("short", for_another) == stock["short"]
    assert decode.metric("hisparse_transfer_failures_total") == failures + 1
    by_name = for_another["hisparse_tickets"][0] | {"host": "localhost"}
    for params, cause in (
        (for_another, "lease"),
        (for_another | {"hisparse_tickets": [by_name]}, "not among the allowed peers"),
        (for_another | {"hisparse_version": 2}, "hisparse_version"),
        (for_another | {"hisparse_tickets": []}, "0 tickets do not serve"),
    ):
        logged = len(decode.log.read_text())
        found = decode.complete(PROMPTS["tiny"], params, max_tokens=1)["choices"][0]["logprobs"]
        assert found["token_logprobs"] == [stock["tiny"][0][1]] and cause in decode.log.read_text()[logged:]
    wait_until(lambda: prefill.is_empty() and decode.is_empty())


def test_a_client_that_leaves_during_an_import_frees_its_memory(servers):
    prefill, decode = servers
    prompt = PROMPTS["other"][100:400]
    params = prefill.prefill(prompt)
    os.killpg(prefill.process.pid, signal.SIGSTOP)
    try:
        engines = psutil.Process(prefill.process.pid).children(recursive=True)
        wait_until(lambda: all(is_frozen(process.pid) for process in engines))
        with ThreadPoolExecutor() as pool:
            call = pool.submit(decode.complete, prompt, params, timeout=3)
            wait_until(lambda: not decode.is_empty())
        assert isinstance(call.exception(), requests.Timeout)
        wait_until(decode.is_empty)
    finally:
        os.killpg(prefill.process.pid, signal.SIGCONT)
    assert decode.metric("hisparse_transfer_failures_total", fault="cancelled") == 1


@pytest.mark.long
def test_vllm_bench_serve_has_no_failed_request(servers, model, tmp_path):
    load = {"num-prompts": 32, "random-input-len": 6000, "random-output-len": 32} if ON_GPU else {}
    load = {"num-prompts": 4, "random-input-len": 300, "random-output-len": 4} | load
    command = [
        *VLLM,
        "bench",
        "serve",
        f"--base-url={servers[0].url}",
        f"--model={model}",
        "--served-model-name=v4",
    ]
    command += [
        "--dataset-name=random",
        "--ignore-eos",
        "--save-result",
        f"--result-filename={tmp_path / 'result'}",
    ]
    subprocess.run([*command, *(f"--{key}={value}" for key, value in load.items())], check=True, timeout=600)
    result = json.loads((tmp_path / "result").read_text())
    assert (result["completed"], result["failed"]) == (load["num-prompts"], 0)
    assert result["total_output_tokens"] == load["num-prompts"] * load["random-output-len"]


def test_a_decoder_outlives_its_prefill_server(servers, stock):
    prefill, decode = servers
    params = prefill.prefill(PROMPTS["short"])
    prefill.close()
    assert decode.reply("short", params) == stock["short"]
    assert decode.metric("hisparse_transfer_failures_total", fault="connection") == 1
    wait_until(decode.is_empty)
