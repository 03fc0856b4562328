"""Real servers on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from hisparse.metrics.collector import EngineCollector
from hisparse.metrics.dashboard.watch import Watch
from hisparse.server.run import make_server
from hisparse.server.settings import ServerSettings
from hisparse.server.worker import Worker
from tests.ports import free_port
from tests.support import ROOT, wait_until

KEY = "test-key"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
EXPORT = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
TOOLS = Path(sys.executable).parent
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Endpoint:
    """A client of whatever answers HTTP on `port`."""

    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def status(self):
        return self.request("/status")[1]

    def request(self, path, body=None, key=KEY):
        """The status and the JSON of a GET, or with a body of a POST."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        try:
            reply = _DIRECT.open(urllib.request.Request(self.url + path, data, headers), timeout=120)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            text = reply.read()
        return reply.status, json.loads(text) if text.startswith(b"{") else text

    def complete(self, prompt, **fields):
        usual = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
        status, reply = self.request("/v1/completions", usual | fields)
        assert status == 200, reply
        return reply

    def chat(self, content, **fields):
        usual = {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
        status, reply = self.request(
            CHAT, {"messages": [{"role": "user", "content": content}]} | usual | fields
        )
        assert status == 200, reply
        return reply

    def events(self, path, body):
        status, stream = self.request(path, body | {"stream": True})
        *events, done = (event.removeprefix(b"data: ") for event in stream.strip().split(b"\n\n"))
        assert (status, done) == (200, b"[DONE]")
        return [*map(json.loads, events)]

    def client(self, key=KEY):
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120, http_client=direct
        )


@contextmanager
def serving(engine, **settings):
    """A real server in a thread of this process, which starts far sooner than a new process."""
    with socket.create_server(("127.0.0.1", 0)) as listener, closing(Worker(engine)) as worker:
        settings = ServerSettings(**{"model_names": ("toy",), "drain_seconds": 0} | settings)
        endpoint = Endpoint(listener.getsockname()[1])
        endpoint.engine, endpoint.listener = engine, listener
        endpoint.http = make_server(worker, settings, Watch("toy", EngineCollector(worker.metrics).collect))
        (thread := threading.Thread(target=endpoint.http.run, args=([listener],), daemon=True)).start()
        try:
            wait_until(lambda: endpoint.http.started)
            yield endpoint
        finally:
            endpoint.http.should_exit = True
            thread.join()


class Process(Endpoint):
    """A program that answers HTTP on `port`, in a process group of its own."""

    def __init__(self, command, port, log, **environment):
        super().__init__(port)
        self.log = log
        inherited = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
        quiet = {"OMP_NUM_THREADS": "1", "DO_NOT_TRACK": "1", "PATH": f"{TOOLS}:{os.environ['PATH']}"}
        with log.open("a") as file:
            self.process = subprocess.Popen(
                [*map(str, command)],
                cwd=ROOT,
                env=inherited | quiet | environment,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def ready(self):
        def answers():
            assert self.process.poll() is None, self.log.read_text()
            with suppress(OSError):
                return self.request("/health")[0] == 200

        wait_until(answers, 300)
        return self


class Server(Process):
    def __init__(self, model, folder, *flags, port=None):
        port, self.flags = port or free_port(), flags
        self._order = folder / f"{port}.fault"
        command = [sys.executable, "-m", "tests.faulty_worker", self._order, "serve", model, "--port", port]
        super().__init__(
            [*command, "--api-key", KEY, "--max-context", "4K", *flags], port, folder / f"{port}.log"
        )

    def fail_in_next_transfer(self, fault):
        self._order.write_text(fault)

    @contextmanager
    def skipping_fetches(self):
        (order := self._order.with_suffix(".fetch")).touch()
        try:
            yield
        finally:
            order.unlink()

    def released(self):
        """The classes whose memory it has released, in order."""
        return re.findall(r"Released (\w+)", self.log.read_text())

    def assert_idle(self):
        """Waits until it holds no request, lease or slot, and no host page but those of unused prefixes."""

        def idle():
            status = self.status()
            held = [status[name] for name in ("running", "waiting", "importing")]
            held += [
                status[end][name] for end in ("exports", "imports") for name in ("pending", "slots_in_use")
            ]
            used = {name: pool["used"] for name, pool in status["pools"].items()}
            return not any(held) and used == {"gpu": 0, "host": status["prefix_bytes"], "requests": 0}

        wait_until(idle)


def router(prefills, decodes, folder, *flags):
    port = free_port()
    command = [TOOLS / "vllm-router", "--vllm-pd-disaggregation", "--policy", "round_robin", "--port", port]
    command += [
        "--host",
        "127.0.0.1",
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
        *flags,
    ]
    command += [word for worker in prefills for word in ("--prefill", worker.url)]
    command += [word for worker in decodes for word in ("--decode", worker.url)]
    return Process(
        [*command, "--worker-startup-check-interval", 1], port, folder / "router.log", OPENAI_API_KEY=KEY
    )


def token_ids(reply):
    return reply["choices"][0]["token_ids"]


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def exported(prefill, prompt):
    return {"kv_transfer_params": prefill.complete(prompt, **EXPORT)["kv_transfer_params"]}
