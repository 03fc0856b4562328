"""`hisparse doctor`."""

from typing import Annotated

import typer

from hisparse.cli import options
from hisparse.cli.output import print_json, printable
from hisparse.errors import ConfigError
from hisparse.tools.doctor import Diagnosis, diagnose
from hisparse.tools.vllm_doctor import diagnose_command


def doctor(
    arguments: Annotated[
        list[str] | None, typer.Argument(help="With --vllm, after --: the arguments of vllm serve.")
    ] = None,
    vllm: Annotated[
        bool, typer.Option("--vllm", help="Instead, say what the connector would refuse of a command.")
    ] = False,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Check the GPU, its link, host memory, Triton and NIXL, and say what to change."""
    if vllm and device:
        raise ConfigError("--device has no meaning beside --vllm")
    if arguments and not vllm:
        raise typer.BadParameter("arguments are taken only with --vllm")
    diagnosis = diagnose_command(arguments or []) if vllm else diagnose(device)
    print_json(diagnosis) if json else _print_findings(diagnosis)
    if not diagnosis.ok:
        raise typer.Exit(1)


def _print_findings(diagnosis: Diagnosis) -> None:
    for name, finding in diagnosis.checks.items():
        print(f"{name:13}{finding.status:9}{printable(finding.found)}")
    if advice := [
        f"{name}: {printable(line)}"
        for name, finding in diagnosis.checks.items()
        for line in (finding.advice or "").splitlines()
    ]:
        print("\nWhat to change", *advice, sep="\n  ")
