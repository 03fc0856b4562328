"""One real server, as its clients see it. The oracle is the engine in this process."""

import asyncio
import http.client
import json
import shutil
import socket
import subprocess
import sys
import tomllib
from contextlib import ExitStack, closing

import pytest
import torch

from hisparse import Engine, EngineSettings, Sampling
from hisparse.server.protocol import ApiError
from hisparse.server.worker import Job, Submission, Worker
from tests.ports import free_port
from tests.servers import KEY, Process, Server, cached_tokens, token_ids
from tests.support import ROOT, TINY_MODEL, assert_one_line, random_tokens, wait_until, write_model

# The openai client marks the completions API so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ENDLESS = {"prompt": [5, 6], "max_tokens": 4000, "ignore_eos": True}
TICKET = {"do_remote_prefill": True, "remote_engine_id": "e", "remote_request_id": "r", "remote_port": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("server") / "toy", True, **TINY_MODEL)


@pytest.fixture(scope="module")
def server(folder):
    limits = ("--max-queue", 4, "--max-requests", 2, "--max-body-mib", 1, "--allow-peer", "127.0.0.1")
    flags = ("--device", "cpu", "--offload", "always", "--verify-rows", 0.1)
    with Server(folder, folder.parent, *flags, *limits) as server:
        yield server.ready()
        server.assert_idle()
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def engine(folder):
    with Engine(folder, EngineSettings(max_context=1024, device="cpu", offload="never")) as engine:
        yield engine


def post(server, body):
    """Sends a request, and leaves its reply unread."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {KEY}"})
    return closing(connection)


def test_a_wrong_row_is_status_500_or_a_streams_last_event_and_the_server_goes_on(server, engine):
    prompt = random_tokens(100, seed=9)
    body = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    with server.skipping_fetches():
        status, whole = server.request("/v1/completions", body)
        stream_status, stream = server.request("/v1/completions", body | {"stream": True})
    *chunks, last, done = (event.removeprefix(b"data: ") for event in stream.strip().split(b"\n\n"))
    assert (status, stream_status, done) == (500, 200, b"[DONE]")
    for reply in (whole, json.loads(last)):
        assert reply["error"]["type"] == "server_error" and "host copy" in reply["error"]["message"]
    (expected,) = engine.generate([prompt], Sampling(max_tokens=8, ignore_eos=True))
    assert [token_ids(json.loads(chunk)) for chunk in chunks] == [expected.token_ids[:1]]  # The prefill's.
    assert token_ids(server.complete(prompt)) == expected.token_ids


def test_the_openai_client_gets_the_engines_text_whole_and_streamed(server, engine):
    client, prompt = server.client(), "Grüße, <b>世界</b>\n"
    (expected,) = engine.generate([prompt], Sampling(max_tokens=60, temperature=0.9, top_p=0.9, seed=7))
    (model,) = client.models.list()
    options = {
        "model": model.id,
        "prompt": prompt,
        "max_tokens": 60,
        "temperature": 0.9,
        "top_p": 0.9,
        "seed": 7,
    }
    reply = client.completions.create(**options)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected.text, expected.finish_reason)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (23, len(expected.token_ids))
    assert "token_ids" not in reply.choices[0].model_extra
    *chunks, last = client.completions.create(
        **options, stream=True, stream_options={"include_usage": True}, extra_body={"return_token_ids": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == expected.token_ids
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, expected.finish_reason]
    assert last.choices == [] and last.usage == reply.usage


def test_batches_samples_echo_and_cached_tokens(server, engine):
    prompts = [random_tokens(300), [7, 8]]
    reply = server.complete(
        prompts, n=2, seed=5, temperature=1, echo=True, model="toy", logprobs=None, top_k=-1
    )
    for choice, (prompt, seed) in zip(
        reply["choices"], [(p, s) for p in prompts for s in (5, 6)], strict=True
    ):
        (expected,) = engine.generate(
            [prompt], Sampling(max_tokens=8, temperature=1, seed=seed, ignore_eos=True)
        )
        assert choice["token_ids"] == expected.token_ids
        assert choice["text"] == engine.vocabulary.decode(prompt) + expected.text
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (302, 334)
    assert cached_tokens(server.complete(prompts[0])) == 256


def test_a_stop_string_ends_the_reply_and_frees_it(server):
    text = server.complete("stop", max_tokens=40, temperature=1, seed=1)["choices"][0]["text"]
    stop = next(text[at : at + 2] for at in range(8, len(text)) if text[at : at + 2].isascii())
    before = server.status()["computed_tokens"]
    (choice,) = server.complete("stop", max_tokens=4000, temperature=1, seed=1, stop=["never", stop])[
        "choices"
    ]
    assert (choice["text"], choice["finish_reason"]) == (text[: text.index(stop)], "stop")
    server.assert_idle()
    assert server.status()["computed_tokens"] - before < 2000


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not a completion request"),
        (b"[]", 400, "Expected `object`"),
        (b'{"prompt": "\xff"}', 400, "not a completion request"),
        (b'{"prompt": "\\ud800"}', 400, "not a completion request"),
        (b'{"prompt": ' + b"[" * 100_000, 400, "not a completion request"),
        ({}, 400, "`prompt`"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [[5], []]}, 400, "empty"),
        ({"prompt": [5, "a"]}, 400, "not a token id"),
        ({"prompt": [5, 1 << 40]}, 400, "outside the vocabulary"),
        ({"prompt": [5] * 4090}, 400, "exceed the context of 4,096"),
        ({"prompt": "a" * 140_000}, 400, "limit of 131,072 characters"),
        ({"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "a", "temperature": "hot"}, 400, "temperature"),
        ({"prompt": "a", "priority": 1 << 63 | 1}, 400, "$.priority"),
        ({"prompt": "a", "logprobs": 0, "echo": True}, 400, "logprobs is not supported with echo"),
        ({"prompt": "a", "frequency_penalty": 2.5}, 400, "frequency_penalty must be a number from -2 to 2"),
        ({"prompt": ["a"] * 65, "n": 2}, 400, "130 choices"),
        ({"prompt": "a", "n": 5}, 400, "at most 4 completions"),
        ({"prompt": "a", "model": "other"}, 404, "'other' is not served"),
        ({"prompt": "a", "kv_transfer_params": TICKET}, 400, "remote_host"),
        ({"prompt": "a", "kv_transfer_params": TICKET | {"hisparse_version": 2}}, 400, "version 2"),
        (
            {"prompt": "a", "kv_transfer_params": TICKET | {"remote_host": "h", "remote_port": 0}},
            400,
            "remote_port",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, body, status, cause):
    found, reply = server.request("/v1/completions", body)
    assert found == status and cause in reply["error"]["message"]
    assert reply["error"].keys() == {"message", "type", "param", "code"}


def test_a_peer_that_is_not_allowed_is_never_contacted(server):
    with socket.create_server(("127.0.0.2", 0)) as bystander:
        params = TICKET | {"remote_host": "127.0.0.2", "remote_port": bystander.getsockname()[1]}
        status, reply = server.request("/v1/completions", {"prompt": "a", "kv_transfer_params": params})
        assert status == 400 and "not among the allowed peers" in reply["error"]["message"]
        bystander.settimeout(0.3)
        with pytest.raises(TimeoutError):
            bystander.accept()


@pytest.mark.parametrize("declared", [True, False])
def test_a_large_body_is_refused_before_it_is_read(server, declared):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.putrequest("POST", "/v1/completions")
        connection.putheader("Authorization", f"Bearer {KEY}")
        connection.putheader(*("Content-Length", 1 << 40) if declared else ("Transfer-Encoding", "chunked"))
        connection.endheaders(None if declared else b"100001\r\n" + b" " * 0x100001)
        reply = connection.getresponse()
        assert reply.status == 413 and "1,048,576 bytes" in json.load(reply)["error"]["message"]


def test_the_key_guards_all_but_health(server):
    for key in (None, "wrong", "é"):
        assert server.request("/health", key=key)[0] == 200
        for path, body in (("/v1/models", None), ("/status", None), ("/v1/completions", {"prompt": "a"})):
            status, reply = server.request(path, body, key)
            assert (status, reply["error"]["code"]) == (401, "invalid_api_key")
    assert [server.request(path)[0] for path in ("/v1/embeddings", "/v1/completions")] == [404, 405]


def test_a_full_queue_refuses_and_clients_that_leave_free_their_places(server):
    before = server.status()["computed_tokens"]
    with post(server, ENDLESS | {"n": 2}), post(server, ENDLESS | {"stream": True}), post(server, ENDLESS):
        wait_until(lambda: (status := server.status())["running"] + status["waiting"] == 4)
        status, reply = server.request("/v1/completions", {"prompt": "a"})
        assert (status, reply["error"]["type"]) == (429, "rate_limit_error")
    server.assert_idle()
    assert server.status()["computed_tokens"] - before < 4000
    assert len(server.complete("a", n=4)["choices"]) == 4


def test_a_client_that_leaves_before_it_has_its_ticket_ends_the_lease(server):
    # Only the first choice is exported, and the reply waits for the second.
    with post(server, ENDLESS | {"n": 2, "kv_transfer_params": {"do_remote_decode": True}}):
        wait_until(lambda: server.status()["exports"]["pending"])
    server.assert_idle()
    assert server.status()["exports"]["failures"] == {}


@pytest.mark.long
def test_sigterm_lets_requests_finish_and_a_model_needs_no_tokenizer(tmp_path, engine):
    (write_model(tmp_path / "toy", True, **TINY_MODEL) / "tokenizer.json").unlink()
    with Server(tmp_path / "toy", tmp_path, "--device", "cpu", "--max-tokens", 100, "--ignore-eos") as server:
        assert server.ready().request("/v1/completions", {"prompt": "text"})[0] == 400
        with post(server, {"prompt": [5, 6]}) as connection:
            wait_until(lambda: server.status()["running"])
            server.process.terminate()
            reply = json.load(connection.getresponse())
        assert server.process.wait(60) == 0
    assert (
        token_ids(reply) == engine.generate([[5, 6]], Sampling(max_tokens=100, ignore_eos=True))[0].token_ids
    )


def test_a_request_that_outlasts_the_drain_gets_an_error(folder, tmp_path):
    with Server(folder, tmp_path, "--device", "cpu", "--drain-seconds", 0) as server:
        with post(server.ready(), ENDLESS) as whole, post(server, ENDLESS | {"stream": True}) as stream:
            wait_until(lambda: server.status()["running"] == 2)
            server.process.terminate()
            assert whole.getresponse().status == 503 and b"is shutting down" in stream.getresponse().read()
        assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("place", "kind"),
    [("engine.engine.sample", RuntimeError), ("offload.rows.upload", torch.OutOfMemoryError)],
    ids=["unknown error", "no memory while pages change"],
)
def test_a_failed_engine_answers_its_requests_and_takes_no_more(folder, monkeypatch, place, kind):
    async def ask_twice(worker):
        job = Job([Submission([5], Sampling(), 0, False, None)])
        await worker.submit(job)
        error = await job.updates.get()
        with pytest.raises(ApiError, match="the cause") as refusal:
            await worker.submit(Job(job.submissions))
        return error.status, refusal.value.status

    def fail(*arguments):
        raise kind("the cause")

    engine, stops = Engine(folder, EngineSettings(max_context=64, device="cpu")), []
    monkeypatch.setattr(f"hisparse.{place}", fail)
    with engine, closing(Worker(engine, lambda: stops.append(1))) as worker:
        assert asyncio.run(ask_twice(worker)) == (500, 503) and stops == [1]


def test_bad_flags_are_refused_before_the_model_is_read(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags in (("--port",), ("--port", 0, "--side-channel-port")):
            assert_one_line(run("serve", "missing", *flags, taken.getsockname()[1]), "Address already in use")
    assert_one_line(run("serve", "missing", "--api-key", ""), "API key")
    assert_one_line(run("serve", "missing", "--side-channel-host", "192.0.2.1"), "shared secret")


def test_settings_that_cannot_work_are_refused_before_the_weights_are_read(run, folder, monkeypatch):
    monkeypatch.setattr("hisparse.engine.source.ModelSource.load", None)
    monkeypatch.setattr("hisparse.memory.device.available_host_bytes", lambda: 8 << 30)
    serve = ("serve", folder, "--port", 0, "--device", "cpu")
    assert_one_line(
        run(*serve, "--max-tokens", 65, "--max-context", 64), "--max-tokens 65", "--max-context 64"
    )
    assert_one_line(run(*serve, "--max-tokens", "64K"), "--max-context 65,536")
    for role in ("both", "prefill", "decode"):
        outcome = run(*serve, "--role", role, "--staging-slots", 12, "--chunk-mib", 1024)
        assert_one_line(outcome, "the staging ring needs 12", "available")


def test_the_version_is_the_projects(run):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert run("--version") == (0, f"hisparse {project['version']}\n", "")


def test_the_log_gives_the_dashboards_address(server):
    assert f"The dashboard is at {server.url}/dashboard\n" in server.log.read_text()


@pytest.mark.long
def test_more_idle_connections_than_the_process_has_files(folder, tmp_path):
    port = free_port()
    command = [
        "prlimit",
        "--nofile=1024:1024",
        sys.executable,
        "-m",
        "hisparse",
        "serve",
        folder,
        "--port",
        port,
    ]
    with (
        Process([*command, "--device", "cpu", "--max-context", 64], port, tmp_path / "log") as server,
        ExitStack() as stack,
    ):
        server.ready()
        for _ in range(1100):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert len(token_ids(server.complete("a"))) == 8
    assert len(server.log.read_text()) < 2000


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("guidellm"), reason="needs guidellm on the PATH")
def test_guidellm_works_with_its_defaults(folder, tmp_path):
    port = free_port()
    command = [sys.executable, "-m", "hisparse", "serve", folder, "--port", port, "--device", "cpu"]
    with Process([*command, "--max-context", "1K"], port, tmp_path / "log") as server:
        flags = ["--backend", f"kind=openai_http,target={server.ready().url}"]
        flags += ["--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=8"]
        flags += ["--constraint", "kind=max_requests,count=4", "--profile", "kind=sweep,sweep_size=3"]
        subprocess.run(["guidellm", "run", *flags], cwd=tmp_path, check=True, timeout=600)
    for benchmark in json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]:
        requests = benchmark["requests"]
        assert not requests["errored"] and {r["output_tokens"] for r in requests["successful"]} == {8}
