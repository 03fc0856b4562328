"""Soaks two prefill and two decode workers on the CPU, which are frozen, killed and restarted at random.

The clients do a router's work, some of them slowly. One decoder has only TCP. One worker of each role, chosen
by the seed, is never killed, since a restart would wipe out what it has leaked. The figures go to standard
output as JSON. The exit status is 1 if `failures` lists anything.
"""

import asyncio
import json
import os
import random
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer

from hisparse import Engine, EngineSettings, Sampling
from hisparse.layout.config import normalise
from hisparse.models.deepseek_v4.random_checkpoint import SMALL_MODEL, write_random_checkpoint
from hisparse.units import GIB, MIB

MODEL = SMALL_MODEL | {"hidden_size": 64, "head_dim": 512, "qk_rope_head_dim": 8, "index_head_dim": 16}
MODEL |= {"q_lora_rank": 32, "o_lora_rank": 16, "moe_intermediate_size": 32}
MODEL |= {"sliding_window": 16, "index_topk": 8, "n_routed_experts": 2, "num_attention_heads": 2}
PROMPTS, REPLY, CLIENTS = 24, 6, 10
TRANSFER_SECONDS, LEASE_SECONDS, PATIENCE_SECONDS = 4, 6, 180
FLAGS = "--port 0 --device cpu --kv-format float32 --max-context 512 --max-requests 3 --offload always"
FLAGS += f" --host-gib {16 * MIB / GIB} --chunk-mib 1 --max-queue 6"
FLAGS += f" --transfer-seconds {TRANSFER_SECONDS} --lease-seconds {LEASE_SECONDS}"
HABITS = {"brisk": 10, "dawdles": 2, "trickles": 2, "reads_slowly": 2, "leaves_midway": 2, "drops_ticket": 1}
FAULTS = {"frozen": 1, "killed": 1, "frozen and killed": 1}
Case = tuple[list[int], list[int]]  # A prompt and its reply.


class Refused(Exception):
    """With a 429 or a 503 in the API's form."""


class Worker:
    """`life` counts its kills, so that a client can tell whether its connection had a reason to break."""

    def __init__(self, name: str, command: list[str], folder: Path, **environment: str) -> None:
        self.name, self.life, self.url, self.disturbed = name, 0, "", False
        self._command, self._folder, self._environment = command, folder, os.environ | environment
        self.start()

    @property
    def log(self) -> Path:
        return self._folder / f"{self.name}-{self.life}.log"

    def start(self) -> None:
        with self.log.open("w") as file:
            self.process = subprocess.Popen(self._command, stdout=file, stderr=file, env=self._environment)

    async def ready(self) -> None:
        while not (started := re.search(r"Serving at (\S+),", self.log.read_text())):
            if self.process.poll() is not None:
                raise RuntimeError(f"{self.name} did not start:\n{self.log.read_text()}")
            await asyncio.sleep(0.1)
        self.url = started[1]

    def kill(self) -> None:
        self.life, self.url = self.life + 1, ""
        self.process.kill()
        self.process.wait()


class Soak:
    def __init__(
        self, workers: list[Worker], cases: list[Case], client: httpx.AsyncClient, seed: int
    ) -> None:
        self._workers, self._cases, self._client, self._rng = workers, cases, client, random.Random(seed)
        self.spared = [self._rng.choice(role).name for role in (workers[:2], workers[2:])]
        self._handovers: asyncio.Queue[tuple[Worker, Worker]] = asyncio.Queue()
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.causes: Counter[str] = Counter()  # Of recomputes.
        self.checked_tokens = 0
        self.failures: list[str] = []

    async def run(self, seconds: float) -> dict[str, dict[str, int]]:
        """Returns what each worker still holds afterwards."""
        await asyncio.gather(*(worker.ready() for worker in self._workers))
        end = time.monotonic() + seconds
        await asyncio.gather(
            *(self._visit(end) for _ in range(CLIENTS)), self._disturb(end), self._disturb(end)
        )
        end = time.monotonic() + 5 * (LEASE_SECONDS + TRANSFER_SECONDS)
        while True:
            held = {worker.name: await self._held(worker) for worker in self._workers}
            if not any(held.values()) or time.monotonic() > end:
                return held
            await asyncio.sleep(0.2)

    async def _held(self, worker: Worker) -> dict[str, int]:
        """Host pages may stay only as prefixes that it can evict."""
        status = (await self._client.get(f"{worker.url}/status")).raise_for_status().json()
        held = {name: status[name] for name in ("running", "waiting", "importing")}
        held |= {f"{name} pool": pool["used"] for name, pool in status["pools"].items()}
        held["host pool"] -= status["prefix_bytes"]
        for end in ("exports", "imports"):
            held |= {f"{end} {name}": status[end][name] for name in ("pending", "slots_in_use")}
        return {name: count for name, count in held.items() if count}

    async def _disturb(self, end: float) -> None:
        """Strikes just as a hand-over begins, since a moment picked blindly would seldom fall in one."""
        rng = self._rng
        while time.monotonic() < end:
            await asyncio.sleep(rng.uniform(1, 5))
            self._handovers = asyncio.Queue() if self._handovers.qsize() else self._handovers
            try:
                worker = rng.choice(await asyncio.wait_for(self._handovers.get(), 1))
            except TimeoutError:
                continue
            await asyncio.sleep(rng.expovariate(20))
            if worker.disturbed:
                continue
            worker.disturbed, fault = True, rng.choices(list(FAULTS), list(FAULTS.values()))[0]
            fault = "frozen" if worker.name in self.spared else fault
            self.faults[f"{worker.name[:-1]} {fault}"] += 1
            if "frozen" in fault:
                worker.process.send_signal(signal.SIGSTOP)
                await asyncio.sleep(rng.uniform(0, 1.5 * TRANSFER_SECONDS))
            if "killed" in fault:
                self.check_alive(worker)
                worker.kill()
                worker.start()
                await worker.ready()
            worker.process.send_signal(signal.SIGCONT)
            worker.disturbed = False

    def check_alive(self, worker: Worker) -> None:
        if (status := worker.process.poll()) is not None:
            self.failures.append(f"{worker.name} ended with {status}: {worker.log.read_text()[-2000:]}")

    async def _visit(self, end: float) -> None:
        while time.monotonic() < end:
            prefill, decode = self._rng.choice(self._workers[:2]), self._rng.choice(self._workers[2:])
            habit = self._rng.choices(list(HABITS), list(HABITS.values()))[0]
            if not (prefill.url and decode.url):
                await asyncio.sleep(0.1)
                continue
            asked = [(prefill, prefill.life)]  # The last is the one that it talks to.
            try:
                outcome = await self._hand_over(prefill, decode, habit, asked)
            except Refused:
                outcome = "refused"
                await asyncio.sleep(0.5)
            except (httpx.HTTPError, ValueError, KeyError) as error:
                worker, life = asked[-1]
                outcome = "cut off by a kill"
                if not isinstance(error, httpx.TransportError) or (worker.life == life and worker.url):
                    outcome = "failed"
                    self.failures.append(f"a client that {habit}, at {worker.name}: {error!r}")
            self.outcomes[outcome] += 1

    async def _hand_over(
        self, prefill: Worker, decode: Worker, habit: str, asked: list[tuple[Worker, int]]
    ) -> str:
        rng, (prompt, expected) = self._rng, self._rng.choice(self._cases)
        body: dict[str, Any] = {"prompt": prompt, "ignore_eos": True, "return_token_ids": True}
        export = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        reply = await self._client.post(f"{prefill.url}/v1/completions", json=body | export)
        await _raise_unless_served(reply)
        self._check(reply.json()["choices"][0]["token_ids"], expected[:1])
        if habit == "drops_ticket":
            return "left"
        if habit == "dawdles":
            await asyncio.sleep(rng.uniform(0, 1.2 * LEASE_SECONDS))
        body |= {"max_tokens": REPLY, "stream": habit != "brisk"}
        data = json.dumps(body | {"kv_transfer_params": reply.json().get("kv_transfer_params")}).encode()

        async def pieces() -> AsyncIterator[bytes]:
            yield data[:100]
            await asyncio.sleep(rng.uniform(0, 2) * (habit == "trickles"))
            self._handovers.put_nowait((prefill, decode))
            yield data[100:]

        while not decode.url:
            await asyncio.sleep(0.1)
        asked.append((decode, decode.life))
        received, cause, headers = list[int](), None, {"Content-Type": "application/json"}
        url = f"{decode.url}/v1/completions"
        async with self._client.stream("POST", url, content=pieces(), headers=headers) as response:
            await _raise_unless_served(response)
            async for line in response.aiter_lines():  # A reply that is not streamed is one line.
                if line not in ("", "data: [DONE]"):
                    event = json.loads(line.removeprefix("data: "))
                    new, cause = event["choices"][0]["token_ids"], event.get("kv_transfer_error", cause)
                    self._check(new, expected[len(received) :][: len(new)])
                    received += new
                    if habit == "leaves_midway":
                        return "left"
                    await asyncio.sleep(0.5 * (habit == "reads_slowly"))
        if len(received) != REPLY:
            raise ValueError(f"the reply ended after {len(received)} tokens")
        if cause:
            self.causes[cause] += 1
        return "right, by a recompute" if cause else "right"

    def _check(self, received: list[int], expected: list[int]) -> None:
        if received != expected:
            raise ValueError(f"got {received} instead of {expected}")
        self.checked_tokens += len(received)


async def _raise_unless_served(response: httpx.Response) -> None:
    if response.status_code != 200:
        error = json.loads(await response.aread())["error"]
        if response.status_code in (429, 503) and error["message"]:
            raise Refused
        raise ValueError(f"status {response.status_code}: {error}")


def plan_cases(model: Path, rng: random.Random) -> list[Case]:
    """Half the prompts share a first page. The replies come from an engine that never offloads or reuses."""
    stem = rng.choices(range(2, 256), k=256)
    prompts = [stem * (n % 2) + rng.choices(range(2, 256), k=rng.randint(1, 60)) for n in range(PROMPTS)]
    settings = EngineSettings(
        offload="never", prefix_interval=0, max_context=512, kv_format="float32", device="cpu"
    )
    with Engine(model, settings) as engine:
        replies = engine.generate(prompts, Sampling(max_tokens=REPLY, ignore_eos=True))
    return [(prompt, reply.token_ids) for prompt, reply in zip(prompts, replies, strict=True)]


def judge(figures: dict[str, Any], logs: dict[str, str]) -> list[str]:
    failures = [f"{name} still holds {held}" for name, held in figures["held"].items() if held]
    failures += [
        f"SIGTERM ended {name} with {code}" for name, code in figures["exit_status"].items() if code != 0
    ]
    for name, log in logs.items():
        if found := re.search("Traceback|Fatal", log):
            failures.append(f"{name} has an error: {log[found.start() :][:2000]}")
    if not (figures["outcomes"].get("right") and figures["faults"]):
        failures.append("the soak was too short to have both an import and a fault")
    return failures


def main(
    seconds: Annotated[int, typer.Option(min=10, max=86_400, help="How long clients keep coming.")] = 300,
    seed: int = 0,
) -> None:
    """Soak two prefill and two decode workers that are frozen, killed and restarted at random."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, key, workers = Path(name), secrets.token_hex(), []
        write_random_checkpoint(folder / "model", normalise("tiny", MODEL), False, 0)
        print("Running the reference...", file=sys.stderr)
        cases = plan_cases(folder / "model", random.Random(seed))
        serve = [sys.executable, "-m", "hisparse", "serve", str(folder / "model"), *FLAGS.split()]
        for worker in ("prefill1", "prefill2", "decode1", "decode2"):
            environment = {"HISPARSE_API_KEY": key, "HISPARSE_PEER_SECRET": key, "OMP_NUM_THREADS": "1"}
            environment |= {"UCX_TLS": "tcp,self"} if worker == "decode2" else {}
            workers.append(Worker(worker, [*serve, "--role", worker[:-1]], folder, **environment))
            stack.callback(workers[-1].kill)
        headers = {"Authorization": f"Bearer {key}", "Connection": "close"}
        client = httpx.AsyncClient(headers=headers, timeout=None, trust_env=False)
        soak = Soak(workers, cases, client, seed)
        print(f"Soaking for {seconds} s...", file=sys.stderr)
        try:
            held = asyncio.run(asyncio.wait_for(soak.run(seconds), seconds + 2 * PATIENCE_SECONDS))
        except (TimeoutError, RuntimeError, httpx.HTTPError) as error:
            logs = "\n".join(f"{each.name}:\n{each.log.read_text()[-2000:]}" for each in workers)
            sys.exit(f"A worker hung or died ({error!r}).\n{logs}")
        for each in workers:
            soak.check_alive(each)
            each.process.terminate()
        for each in workers:
            with suppress(subprocess.TimeoutExpired):
                each.process.wait(PATIENCE_SECONDS)
        figures = {
            "version": 1,
            "seconds": seconds,
            "outcomes": soak.outcomes,
            "checked_tokens": soak.checked_tokens,
            "faults": soak.faults,
            "never_killed": soak.spared,
            "recomputes": soak.causes,
            "held": held,
            "exit_status": {each.name: each.process.returncode for each in workers},
        }
        failures = soak.failures + judge(figures, {log.name: log.read_text() for log in folder.glob("*.log")})
    print(json.dumps(figures | {"failures": failures}, indent=2))
    raise typer.Exit(bool(failures))


if __name__ == "__main__":
    typer.run(main)
