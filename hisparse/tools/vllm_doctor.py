"""Asks the vLLM connector what it would say to a `vllm serve` command. No weight is read."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch

from hisparse.errors import ConfigError, HisparseError
from hisparse.results.verdict import Verdict
from hisparse.tools.doctor import Diagnosis, Finding


def diagnose_command(arguments: Sequence[str]) -> Diagnosis:
    """`arguments` follow `vllm serve`, and may begin with those words."""
    arguments = arguments[2:] if [*arguments[:2]] == ["vllm", "serve"] else arguments
    if not arguments:
        raise ConfigError("--vllm needs the arguments of vllm serve, after --")
    if importlib.util.find_spec("vllm") is None:
        raise ConfigError("--vllm needs vLLM: run it in vLLM's environment")
    device = "cuda" if torch.cuda.device_count() else "cpu"
    verdict = _ask(arguments, device)
    checks = {
        "vllm_command": _finding(verdict.command, f"hisparse accepts it in vLLM {verdict.vllm_version}"),
        "vllm_machine": _finding(verdict.machine, "nothing of this machine is refused"),
    }
    return Diagnosis(ok=not (verdict.command or verdict.machine), device=device, checks=checks)


def _ask(arguments: Sequence[str], device: str) -> Verdict:
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_TARGET_DEVICE": device}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "verdict.json")
        command = [sys.executable, "-m", "hisparse_vllm.verdict", str(result), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
        if not result.exists():
            cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
            raise HisparseError(f"vLLM did not read the command: {cause}")
        return msgspec.json.decode(result.read_bytes(), type=Verdict)


def _finding(refusals: list[str], otherwise: str) -> Finding:
    if not refusals:
        return Finding("ok", otherwise)
    return Finding("failed", f"{len(refusals)} refused", "\n".join(refusals))
