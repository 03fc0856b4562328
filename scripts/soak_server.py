"""Soaks `hisparse serve` on the CPU with clients that come and go, and checks every token and every pool.

The server has a tiny model of random weights and small pools, so that it spills, preempts and reuses
prefixes. The figures go to standard output as JSON. The exit status is 1 if `failures` lists anything.
"""

import asyncio
import json
import random
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
from prometheus_client.parser import text_string_to_metric_families

from hisparse import Engine, EngineSettings, Sampling
from hisparse.cli.output import track
from hisparse.layout.config import normalise
from hisparse.memory.headroom import process_bytes
from hisparse.models.deepseek_v4.random_checkpoint import SMALL_MODEL, write_random_checkpoint
from hisparse.units import GIB, MIB

MODEL = SMALL_MODEL | {"hidden_size": 64, "head_dim": 32, "qk_rope_head_dim": 8, "index_head_dim": 16}
MODEL |= {"q_lora_rank": 32, "o_lora_rank": 16, "moe_intermediate_size": 32}
MODEL |= {"sliding_window": 16, "index_topk": 8, "n_routed_experts": 2, "num_attention_heads": 2}
CONTEXT, LONGEST_REPLY, LINES, CLIENTS = 768, 24, 6, 18
ABANDONED_TOKENS = CONTEXT - 8  # What the last client asks for. It leaves after one.
GPU_BYTES, HOST_BYTES = 0.73 * MIB, 3 * MIB  # The GPU has room for every line, but for only four whole.
MOST_RSS_GROWTH_MIB = 16
ENOUGH_FOR_ALL_EVENTS = 200  # Fewer requests may happen to cause no spill or no preemption.
PATIENCE_SECONDS = 120  # For the server to start and to end. It gets a tenth of that to fall idle.
# What a client does, and how often. One that gives up when queued has the lowest priority, and one that
# gives up in prefill the highest.
HABITS = {"stays": 14, "leaves_queued": 2, "leaves_in_prefill": 2, "leaves_midway": 2}


@dataclass
class Visit:
    """One request, and what came of it."""

    habit: str
    body: dict[str, Any]
    expected: list[int]
    leave_after_seconds: float | None
    leave_after_tokens: int | None
    received: list[int] = field(default_factory=list)
    finished: bool = False
    error: str | None = None

    def fault(self) -> str | None:
        if self.received != (self.expected if self.finished else self.expected[: len(self.received)]):
            return f"got {self.received} instead of {self.expected}"
        return self.error or ("the reply had no end" if self.habit == "stays" and not self.finished else None)


def plan_visits(model: Path, count: int, rng: random.Random) -> list[Visit]:
    """Prompts recur and share beginnings. Their replies come from an engine that never spills or reuses."""

    def text(low: int, high: int) -> list[int]:
        return rng.choices(range(2, 256), k=rng.randint(low, high))

    stems = [text(260, 640) for _ in range(count // 50 + 2)]
    prompts = [rng.choice(stems) + text(1, 60) for _ in range(count // 5 + 1)]
    settings = EngineSettings(
        offload="never", prefix_interval=0, max_context=CONTEXT, kv_format="float32", device="cpu"
    )
    with Engine(model, settings) as engine:
        replies = engine.generate(prompts, Sampling(max_tokens=LONGEST_REPLY, ignore_eos=True))
    visits = []
    for habit in rng.choices(list(HABITS), list(HABITS.values()), k=count):
        number, midway = rng.randrange(len(prompts)), habit == "leaves_midway"
        tokens = rng.randint(1, LONGEST_REPLY) if habit == "stays" else LONGEST_REPLY
        body = {
            "prompt": prompts[number],
            "max_tokens": tokens,
            "stream": midway or rng.random() < 0.5,
            "priority": {"leaves_queued": 4, "leaves_in_prefill": 0}.get(habit, rng.randint(1, 3)),
            "ignore_eos": True,
            "return_token_ids": True,
        }
        seconds = {"leaves_queued": rng.uniform(0.1, 1), "leaves_in_prefill": rng.uniform(0, 0.2)}.get(habit)
        after_tokens = rng.randint(1, tokens // 2) if midway else None
        visits.append(Visit(habit, body, replies[number].token_ids[:tokens], seconds, after_tokens))
    return visits


@contextmanager
def serving(model: Path, log: Path, key: str) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """The server's process and its URL."""
    flags = f"--port 0 --api-key {key} --device cpu --kv-format float32 --max-context {CONTEXT}"
    flags += f" --max-requests {LINES} --gpu-gib {GPU_BYTES / GIB} --host-gib {HOST_BYTES / GIB}"
    command = [sys.executable, "-m", "hisparse", "serve", str(model), *flags.split()]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            end = time.monotonic() + PATIENCE_SECONDS
            while not (started := re.search(r"Serving at (\S+),", log.read_text())):
                if server.poll() is not None or time.monotonic() > end:
                    sys.exit(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield server, started[1]
        finally:
            server.kill()


async def send(visit: Visit, client: httpx.AsyncClient) -> None:
    """Leaving the block early closes the connection."""
    try:
        async with (
            asyncio.timeout(visit.leave_after_seconds),
            client.stream("POST", "/v1/completions", json=visit.body) as response,
        ):
            async for line in response.aiter_lines():  # A reply that is not streamed is one line.
                if line in ("", "data: [DONE]"):
                    continue
                (choice,) = json.loads(line.removeprefix("data: "))["choices"]
                visit.received += choice["token_ids"]
                visit.finished = choice["finish_reason"] == "length"
                if visit.leave_after_tokens and len(visit.received) >= visit.leave_after_tokens:
                    return
    except TimeoutError:
        pass
    except httpx.HTTPError as error:
        visit.error = repr(error)
    except (KeyError, ValueError):
        visit.error = f"status {response.status_code}: {line}"


async def read_metrics(client: httpx.AsyncClient) -> dict[str, int]:
    """Each metric's sum under its name, and a pool's value under "name:pool"."""
    values: Counter[str] = Counter()
    for family in text_string_to_metric_families((await client.get("/metrics")).raise_for_status().text):
        for sample in family.samples:
            pool = f":{sample.labels['pool']}" if "pool" in sample.labels else ""
            values[sample.name.removeprefix("hisparse_") + pool] += int(sample.value)
    return dict(values)


async def read_leaks(client: httpx.AsyncClient) -> dict[str, int]:
    """What an idle server still holds. Host pages may stay only as prefixes that it can evict."""
    now, status = await read_metrics(client), (await client.get("/status")).raise_for_status().json()
    return {
        "requests": now["requests_running"] + now["requests_waiting"],
        "lines": status["pools"]["requests"]["used"],
        "gpu_bytes": now["pool_used_bytes:gpu"],
        "host_bytes": now["pool_used_bytes:host"] - now["pool_reclaimable_bytes:host"],
    }


async def wait_until_idle(client: httpx.AsyncClient) -> None:
    """Gives up without an error: what is left counts as leaked."""
    end = time.monotonic() + PATIENCE_SECONDS / 10
    while any((await read_leaks(client)).values()) and time.monotonic() < end:
        await asyncio.sleep(0.1)


async def abandon_a_stream(client: httpx.AsyncClient) -> dict[str, int]:
    """The server must be idle, so that every token that it generates meanwhile is this stream's."""
    body = {"prompt": [5, 6], "max_tokens": ABANDONED_TOKENS, "stream": True}
    body |= {"ignore_eos": True, "return_token_ids": True}
    before = (await read_metrics(client))["generated_tokens_total"]
    await send(Visit("leaves_midway", body, [], None, 1), client)
    await wait_until_idle(client)
    after = (await read_metrics(client))["generated_tokens_total"]
    return {"asked": ABANDONED_TOKENS, "generated": after - before}


async def soak(visits: list[Visit], client: httpx.AsyncClient, pid: int) -> dict[str, Any]:
    pending, rss_mib = (visits[number] for number in track(range(len(visits)), "Soaking")), []

    async def keep_visiting() -> None:
        for visit in pending:
            await send(visit, client)
            if rss := process_bytes("VmRSS", pid):
                rss_mib.append(rss / MIB)

    await asyncio.gather(*(keep_visiting() for _ in range(CLIENTS)))
    await wait_until_idle(client)
    now, size = await read_metrics(client), len(rss_mib) // 4
    abandoned = await abandon_a_stream(client)
    counts = "generated_tokens spilled_pages promoted_pages cache_misses preemptions prefix_hit_tokens"
    return {
        "server": {name: now[f"{name}_total"] for name in counts.split()},
        "leaked": await read_leaks(client),  # On a slow machine, a stream that goes on shows here.
        "abandoned_stream": abandoned,
        "rss_mib_by_quarter": [round(statistics.median(rss_mib[i * size :][:size]), 1) for i in range(4)],
    }


def judge(visits: list[Visit], figures: dict[str, Any], log: str) -> list[str]:
    failures = [f"request {n} ({v.habit}): {v.fault()}" for n, v in enumerate(visits) if v.fault()]
    failures += [f"leaked {count} {name}" for name, count in figures["leaked"].items() if count]
    if len(visits) >= ENOUGH_FOR_ALL_EVENTS:
        failures += [f"the load caused no {name}" for name, count in figures["server"].items() if not count]
    asked, generated = (figures["abandoned_stream"][name] for name in ("asked", "generated"))
    if not 0 < generated < asked / 4:
        failures.append(f"a stream that was left after one token got {generated} of its {asked}")
    _, warm, _, last = figures["rss_mib_by_quarter"]
    if last - warm > MOST_RSS_GROWTH_MIB:
        failures.append(f"the server's memory grew from {warm} to {last} MiB")
    if figures["exit_status"] != 0:
        failures.append(f"SIGTERM ended the server with status {figures['exit_status']}")
    if re.search(r"Traceback| ERROR ", log):
        failures.append(f"the server logged an error: {log[-2000:]}")
    return failures


def main(
    requests: Annotated[int, typer.Option(min=20, max=100_000)] = 1000,
    seed: int = 0,
    limit_seconds: Annotated[int, typer.Option(min=1, help="The longest that the load may take.")] = 1800,
) -> None:
    """Soak `hisparse serve` on the CPU with clients that come and go."""
    with tempfile.TemporaryDirectory() as folder:
        model, log, key = Path(folder, "model"), Path(folder, "server.log"), secrets.token_hex()
        write_random_checkpoint(model, normalise("tiny", MODEL), False, 0)
        print("Running the reference...", file=sys.stderr)
        visits = plan_visits(model, requests, random.Random(seed))
        with serving(model, log, key) as (server, url):
            headers, began = {"Authorization": f"Bearer {key}"}, time.monotonic()
            client = httpx.AsyncClient(base_url=url, headers=headers, timeout=None, trust_env=False)
            try:
                figures = asyncio.run(asyncio.wait_for(soak(visits, client, server.pid), limit_seconds))
            except (TimeoutError, httpx.HTTPError) as error:
                sys.exit(f"The server hung or died ({error!r}):\n{log.read_text()[-5000:]}")
            figures["seconds"] = round(time.monotonic() - began, 1)
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(PATIENCE_SECONDS)
            figures["exit_status"] = server.returncode
        failures = judge(visits, figures, log.read_text())
    sent = {
        "version": 1,
        "requests": requests,
        "streamed": sum(visit.body["stream"] for visit in visits),
        "habits": Counter(visit.habit for visit in visits),
        "finished": sum(visit.finished for visit in visits),
        "left_before_a_token": sum(not visit.received for visit in visits),
        "left_mid_stream": sum(bool(visit.received) and not visit.finished for visit in visits),
        "checked_tokens": sum(len(visit.received) for visit in visits),
    }
    print(json.dumps(sent | figures | {"failures": failures}, indent=2))
    raise typer.Exit(bool(failures))


if __name__ == "__main__":
    typer.run(main)
