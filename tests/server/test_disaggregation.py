"""Prefill and decode in separate processes, with real NIXL, vllm-router and the openai client."""

import itertools
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.ports import free_port
from tests.servers import Endpoint, Process, Server, cached_tokens, exported, router, token_ids
from tests.support import ROOT, TINY_MODEL, random_tokens, wait_until, write_model

# The openai client marks the completions API so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

# Real row sizes, so that a prompt takes several chunks of the smallest size that the command line allows.
MODEL = TINY_MODEL | {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
COMMON = (
    "--device",
    "cpu",
    "--kv-format",
    "float32",
    "--host-gib",
    0.5,
    "--max-requests",
    4,
    "--chunk-mib",
    1,
)
FAULT_TOKENS = 1150


class Cluster:
    """A single server, and two workers of each role with different settings. It restarts the dead."""

    def __init__(self, stack, folder):
        self._stack, self.folder, self._seeds = stack, folder, itertools.count(1)
        self.model = write_model(folder / "model", True, **MODEL)
        quick = ("--transfer-seconds", 6, "--lease-seconds", 8)
        self.single = self.start("--offload", "never")
        self.workers = [
            self.start("--role", "prefill", "--side-channel-port", free_port(), *quick),
            self.start("--role", "prefill", "--offload", "always", "--spill-transport", "nixl"),
            self.start("--role", "decode", "--offload", "always", "--import-path", "staged", *quick),
            self.start("--role", "decode"),
        ]
        self.single.ready()

    def start(self, *flags, port=None):
        server = Server(self.model, self.folder, *COMMON, "--peer-secret", "shared", *flags, port=port)
        server.own_flags = flags
        return self._stack.enter_context(server)

    def revive(self):
        self.workers = [
            worker if worker.process.poll() is None else self.start(*worker.own_flags, port=worker.port)
            for worker in self.workers
        ]
        return [worker.ready() for worker in self.workers]

    def new_prompt(self, length=FAULT_TOKENS):
        return random_tokens(length, next(self._seeds))

    def assert_right(self, reply, prompt, cause=None):
        """The reply is the single server's, and was imported unless it names the `cause` of a recompute."""
        assert token_ids(reply) == token_ids(self.single.complete(prompt))
        assert cached_tokens(reply) == (0 if cause else len(prompt))
        assert cause in reply["kv_transfer_error"] if cause else "kv_transfer_error" not in reply

    def assert_works(self, prefill, decode):
        prompt = self.new_prompt(300)
        self.assert_right(decode.complete(prompt, **exported(prefill, prompt)), prompt)
        prefill.assert_idle(), decode.assert_idle()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("cluster"))


@pytest.fixture
def pair(cluster):
    """The prefill and the decode worker that have short deadlines."""
    return cluster.revive()[::2]


@pytest.mark.long
def test_two_prefill_and_two_decode_workers_give_a_single_servers_tokens(cluster):
    workers = cluster.revive()
    before = [worker.status() for worker in workers]
    lengths = [1, 2, 3, 4, 5, 127, 128, 129, 252, 253, 254, 255, 256, 257, 511, 512, 513, 1025]
    prompts = [cluster.new_prompt(length) for length in lengths]
    extras = {"return_token_ids": True, "ignore_eos": True}
    with router(workers[:2], workers[2:], cluster.folder) as front:
        client = front.ready().client()

        def ask(client, prompt, **options):
            sampling = {"temperature": len(prompt) % 2, "seed": len(prompt), "max_tokens": 8}
            return client.completions.create(
                model="model", prompt=prompt, extra_body=extras, **sampling | options
            )

        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(lambda prompt: ask(client, prompt), prompts))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert reply.choices == ask(cluster.single.client(), prompt).choices
            assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 8)
        whole = ask(cluster.single.client(), "Grüße " * 50).choices[0]
        pieces = [chunk.choices[0] for chunk in ask(client, "Grüße " * 50, stream=True) if chunk.choices]
        assert "".join(piece.text for piece in pieces) == whole.text
        assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
        assert len(token_ids(front.complete(prompts[5]))) == 8  # With no model named.
    work = []
    for worker, earlier, end in zip(workers, before, ["exports"] * 2 + ["imports"] * 2, strict=True):
        worker.assert_idle()
        status = worker.status()
        assert status[end]["failures"] == earlier[end]["failures"]
        assert status[end]["transfers"] - earlier[end]["transfers"] == 10
        work.append(status["computed_tokens"] - earlier["computed_tokens"])
    assert sum(work[2:]) == 20 * 7  # The decoders ran no prompt token.
    assert workers[1].status()["nixl_spill_bytes"] and "GB/s staged and" in workers[3].log.read_text()


def test_a_chat_with_its_options_crosses_the_router_whole_and_streamed(cluster):
    prefill, decode = cluster.revive()[1::2]
    before = decode.status()
    options = {
        "model": "model",
        "messages": [{"role": "user", "content": "Grüße"}],
        "temperature": 1,
        "seed": 4,
    }
    options |= {"max_completion_tokens": 4, "logprobs": True, "top_logprobs": 2, "logit_bias": {"1": 30}}
    options["extra_body"] = {
        "min_tokens": 4,
        "ignore_eos": True,
        "top_k": 40,
        "cache_salt": "a",
        "bad_words": ["x"],
    }
    (expected,) = cluster.single.client().chat.completions.create(**options).choices
    with router([prefill], [decode], cluster.folder) as front:
        create = front.ready().client().chat.completions.create
        (whole,), chunks = (
            create(**options).choices,
            [c.choices[0] for c in create(**options, stream=True) if c.choices],
        )
    assert whole.message == expected.message
    assert "".join(chunk.delta.content for chunk in chunks) == expected.message.content
    for entries in (whole.logprobs.content, [entry for chunk in chunks for entry in chunk.logprobs.content]):
        assert [(e.token, pytest.approx(e.logprob, abs=1e-3)) for e in entries] == [
            (e.token, e.logprob) for e in expected.logprobs.content
        ]
    assert decode.status()["computed_tokens"] - before["computed_tokens"] == 2 * 3  # No prompt token.


def test_a_corrupted_chunk_ends_in_a_recompute(cluster, pair):
    (prefill, decode), prompt = pair, cluster.new_prompt()
    prefill.fail_in_next_transfer("corrupt")
    cluster.assert_right(decode.complete(prompt, **exported(prefill, prompt)), prompt, "checksum")
    cluster.assert_works(prefill, decode)


@pytest.mark.long
def test_an_unread_lease_frees_its_pages_and_ends_in_a_recompute(cluster, pair):
    (prefill, decode), prompt = pair, cluster.new_prompt(300)
    params = exported(prefill, prompt)
    assert (status := prefill.status())["pools"]["host"]["used"] > status["prefix_bytes"]
    prefill.assert_idle()
    cluster.assert_right(decode.complete(prompt, **params), prompt, "expired")


def test_a_frozen_prefill_worker_ends_in_a_recompute_and_fails_no_other_import(cluster, pair):
    (prefill, decode), prompt, other = pair, cluster.new_prompt(), cluster.new_prompt(300)
    other_params, params = exported(cluster.workers[1], other), exported(prefill, prompt)
    prefill.fail_in_next_transfer("SIGSTOP")
    try:
        with ThreadPoolExecutor(1) as pool:
            stuck = pool.submit(decode.complete, prompt, **params)
            os.waitpid(prefill.process.pid, os.WUNTRACED)
            cluster.assert_right(decode.complete(other, **other_params), other)
            cluster.assert_right(stuck.result(), prompt, "6 s passed")
    finally:
        prefill.process.send_signal(signal.SIGCONT)
    cluster.assert_works(prefill, decode)


@pytest.mark.long
def test_a_killed_and_then_restarted_prefill_worker_ends_in_a_recompute(cluster, pair):
    (prefill, decode), prompt, stale = pair, cluster.new_prompt(), cluster.new_prompt(300)
    stale_params, params = exported(prefill, stale), exported(prefill, prompt)
    prefill.fail_in_next_transfer("SIGKILL")
    cluster.assert_right(decode.complete(prompt, **params), prompt, " ")
    assert prefill.process.wait(60) == -signal.SIGKILL
    decode.assert_idle()
    prefill = cluster.revive()[0]
    cluster.assert_right(decode.complete(stale, **stale_params), stale, "has been restarted")
    cluster.assert_works(prefill, decode)


@pytest.mark.long
def test_the_router_sends_requests_to_a_dead_prefill_worker_until_its_health_check_fails(cluster, pair):
    (prefill, decode), prompt, short = pair, cluster.new_prompt(), {"prompt": [5, 6], "max_tokens": 2}
    both, often = cluster.workers[:2], ("--health-check-interval-secs", 1)
    with (
        router([prefill], [decode], cluster.folder) as alone,
        router(both, [decode], cluster.folder) as usual,
        router(both, [decode], cluster.folder, *often) as watchful,
    ):

        def statuses(front):
            return sorted(front.request("/v1/completions", short)[0] for _ in range(4))

        assert statuses(usual.ready()) == statuses(watchful.ready()) == [200] * 4
        prefill.fail_in_next_transfer("SIGKILL")
        reply = alone.ready().complete(prompt)
        assert reply["kv_transfer_error"] and token_ids(reply) == token_ids(cluster.single.complete(prompt))
        assert prefill.process.wait(60) == -signal.SIGKILL
        assert statuses(usual) == [200, 200, 500, 500]
        wait_until(lambda: statuses(watchful) == [200] * 4, 30)
    decode.assert_idle()


def test_a_decoder_killed_mid_transfer_leaves_nothing_behind(cluster, pair):
    (prefill, decode), prompt = pair, cluster.new_prompt()
    params, failures = exported(prefill, prompt), prefill.status()["exports"]["failures"]
    decode.fail_in_next_transfer("SIGKILL")
    with pytest.raises(OSError):
        decode.complete(prompt, **params)
    assert decode.process.wait(60) == -signal.SIGKILL
    prefill.assert_idle()
    assert prefill.status()["exports"]["failures"]["connection"] == failures.get("connection", 0) + 1
    cluster.assert_works(prefill, cluster.workers[3])


@pytest.mark.long
def test_a_different_layout_is_named_and_ends_in_a_recompute(cluster):
    decode, prompt = cluster.workers[3].ready(), cluster.new_prompt(300)
    with cluster.start("--kv-format", "fp8") as prefill:
        reply = decode.complete(prompt, **exported(prefill.ready(), prompt))
        cluster.assert_right(
            reply, prompt, "row_format.fp8_elements is 448 at the sender and 0 at the receiver"
        )
        prefill.assert_idle(), decode.assert_idle()


def test_a_request_that_the_decoder_refuses_ends_its_lease(cluster):
    prefill, decode = cluster.workers[1].ready(), cluster.workers[3].ready()
    body = {"prompt": [5, 6], "max_tokens": 5000} | exported(prefill, [5, 6])
    assert decode.request("/v1/completions", body)[0] == 400
    prefill.assert_idle()
    assert "expired" not in prefill.status()["exports"]["failures"]


@pytest.mark.long
def test_the_launch_script_serves_drains_and_stops_everything(cluster):
    port, prompt, late = free_port(), cluster.new_prompt(300), cluster.new_prompt(1000)
    command = [ROOT / "scripts/serve-split.sh", cluster.model, *COMMON, "--max-context", "1K"]
    command += ["--drain-seconds", 120]
    with Process(command, port, cluster.folder / "script.log", PORT=str(port)) as script:
        assert token_ids(script.ready().complete(prompt)) == token_ids(cluster.single.complete(prompt))
        assert "a trial ran at" in script.log.read_text()
        prefill = Endpoint(int(re.search(r":(\d+), role prefill", script.log.read_text())[1]))
        before = prefill.status()["computed_tokens"]
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(script.complete, late)
            wait_until(lambda: prefill.status()["computed_tokens"] > before)
            script.process.terminate()
            assert token_ids(reply.result()) == token_ids(cluster.single.complete(late))
        assert script.process.wait(60) == 0 and "import failed" not in script.log.read_text()
        with pytest.raises(ProcessLookupError):
            os.killpg(script.process.pid, 0)


@pytest.mark.gpu
def test_workers_on_a_gpu_import_while_they_decode(tmp_path):
    model, prompts = (
        write_model(tmp_path / "model", True, **TINY_MODEL),
        [random_tokens(300 + n, n) for n in range(6)],
    )
    flags = (
        "--dtype",
        "float32",
        "--kv-format",
        "float32",
        "--gpu-gib",
        1,
        "--host-gib",
        1,
        "--offload",
        "always",
    )
    with (
        Server(model, tmp_path, "--role", "prefill", *flags) as prefill,
        Server(model, tmp_path, "--role", "decode", *flags) as decode,
        ThreadPoolExecutor(3) as pool,
    ):
        prefill.ready(), decode.ready()
        replies = list(pool.map(lambda p: decode.complete(p, max_tokens=40, **exported(prefill, p)), prompts))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert cached_tokens(reply) == len(prompt)
            assert token_ids(reply) == token_ids(prefill.complete(prompt, max_tokens=40))
        prefill.assert_idle(), decode.assert_idle()
        assert "are staged" in decode.log.read_text()
        for worker in (prefill, decode):
            worker.process.terminate()
            assert worker.process.wait(60) == 0
