"""`vllm serve` on loopback."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.in_vllm.engines import ASYNC, ENGINE, FAR, NEW_TOKENS, PROMPTS
from tests.ports import free_port
from tests.support import wait_until

VLLM = [sys.executable, "-m", "vllm.entrypoints.cli.main"]


class Server:
    """With no connector it is stock vLLM, and does not load our plugin."""

    def __init__(self, model, log, connector, **options):
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", log
        command = [*VLLM, "serve", model, "--host=127.0.0.1", f"--port={port}"]
        own = {
            "kv_transfer_config": connector or False,
            "served_model_name": "v4",
            "skip_tokenizer_init": False,
        }
        for name, value in (ENGINE | ASYNC | FAR | own | options).items():
            flag = f"--{name.replace('_', '-')}"
            if value is not False:
                text = value if isinstance(value, str) else json.dumps(value)
                command += [flag] if value is True else [flag, text]
        with log.open("w") as file:
            environment = os.environ | {"UCX_NET_DEVICES": "lo"}
            if not connector or connector["kv_connector_extra_config"].get("explain"):
                environment["VLLM_PLUGINS"] = "adapter,hisparse" if connector else "adapter"
            self.process = subprocess.Popen(
                command, stdout=file, stderr=file, env=environment, process_group=0
            )

    def is_up(self):
        assert self.process.poll() is None, self.log.read_text()[-5000:]
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{self.url}/health", timeout=60).ok

    def complete(self, prompt, params=None, timeout=300, engine=None, **options):
        body = {"model": "v4", "prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 0}
        body |= {
            "ignore_eos": True,
            "seed": 0,
            "return_tokens_as_token_ids": True,
            "kv_transfer_params": params,
        } | options
        headers = {} if engine is None else {"X-data-parallel-rank": str(engine)}
        response = requests.post(f"{self.url}/v1/completions", json=body, headers=headers, timeout=timeout)
        assert response.ok, response.text
        return response.json()

    def prefill(self, prompt, **options):
        return self.complete(prompt, {"do_remote_decode": True}, max_tokens=1, **options)[
            "kv_transfer_params"
        ]

    def reply(self, name, params=None, **options):
        found = self.complete(PROMPTS[name], params, **options)["choices"][0]["logprobs"]
        tokens = [int(token.removeprefix("token_id:")) for token in found["tokens"]]
        return [list(pair) for pair in zip(tokens, found["token_logprobs"], strict=True)]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(requests.get(f"{self.url}/metrics", timeout=60).text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def explained(self, reply):
        """The report on a reply's request, once it has ended."""

        def find():
            listed = requests.get(f"{self.url}/v1/hisparse/requests", timeout=60).json()
            return [own for own in listed["requests"][listed["unfinished"] :] if reply["id"] in own["id"]]

        wait_until(find)
        return find()[0]

    def is_empty(self):
        return self.metric("hisparse_pool_used_bytes") == 0 < self.metric("hisparse_pool_capacity_bytes")

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
