"""What the vLLM connector would say to a command, on its way from vLLM's process to the doctor."""

from msgspec import Struct


class Verdict(Struct, frozen=True):
    vllm_version: str
    command: list[str]  # Refusals that hold on any machine.
    machine: list[str]
