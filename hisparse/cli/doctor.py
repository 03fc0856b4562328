"""`hisparse doctor`."""

import typer

from hisparse.cli import options
from hisparse.cli.output import print_json, printable
from hisparse.tools.doctor import Diagnosis, diagnose


def doctor(device: options.Device = None, json: options.Json = False) -> None:
    """Check the GPU, its link, host memory, Triton and NIXL, and say what to change."""
    diagnosis = diagnose(device)
    print_json(diagnosis) if json else _print_findings(diagnosis)
    if not diagnosis.ok:
        raise typer.Exit(1)


def _print_findings(diagnosis: Diagnosis) -> None:
    for name, finding in diagnosis.checks.items():
        print(f"{name:13}{finding.status:9}{printable(finding.found)}")
    if advice := [
        f"{name}: {finding.advice}" for name, finding in diagnosis.checks.items() if finding.advice
    ]:
        print("\nWhat to change", *advice, sep="\n  ")
