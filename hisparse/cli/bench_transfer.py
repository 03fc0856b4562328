"""`hisparse bench transfer`."""

from typing import Annotated

import typer

from hisparse.bench.transfer.bench import TransferBenchSettings, TransferResult, bench_transfer
from hisparse.cli import options
from hisparse.cli.output import print_json, print_report, track
from hisparse.units import MIB, format_bytes

_LABELS = {
    "staged": "staged",
    "staged_unchecked": "staged, no checksums",
    "direct": "direct",
    "direct_from_host": "direct, from a ring in host memory",
}


def transfer(
    context: Annotated[
        int | None, options.token_option("Tokens of the request.", "128K; 16K on a CPU")
    ] = None,
    layers: Annotated[
        int | None, typer.Option(min=1, help="How many of the 43 layers.", show_default="43; 5 on a CPU")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Timed imports by each staged route.")] = 9,
    steps: Annotated[
        int | None,
        typer.Option(min=0, max=10000, help="Decode steps beside imports.", show_default="100; 10 on a CPU"),
    ] = None,
    chunk_mib: Annotated[int, typer.Option(min=1, max=1024, help="The size of a staging slot.")] = 64,
    key_format: options.Keys = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Time the import of a V4-Flash request from another process, staged and direct."""
    settings = TransferBenchSettings(
        context=context,
        layers=layers,
        repeats=repeats,
        steps=steps,
        chunk_bytes=chunk_mib * MIB,
        key_format=key_format or "fp8",
        device=device,
    )
    result = bench_transfer(settings, track)
    print_json(result) if json else _print_table(result)


def _print_table(result: TransferResult) -> None:
    rows = [
        (
            _LABELS.get(name, f"auto, which chose {route.path}") + " (by socket)" * (route.path == "socket"),
            f"{route.gb_per_second:.2f}",
            f"{route.ms:.1f}",
            f"{route.least_ms:.1f}-{route.most_ms:.1f}",
        )
        for name, route in result.routes.items()
    ]
    notes = [
        "Times include the snapshot, packing and admission. Each route's last import was checked.",
        f"Staged ran at {result.staged_over_direct:.1f}x the speed of direct. "
        f"Checksums changed its time by {result.checksum_cost:+.0%}.",
    ]
    if decode := result.decode:
        notes.append(
            f"A decode step of {decode.requests} requests took {decode.alone_ms:.1f} ms alone, and "
            f"{decode.importing_ms:.1f} ms beside {decode.imports_per_second:.1f} imports a second."
        )
    size = format_bytes(result.bytes)
    title = f"{result.context:,} tokens of {result.layers} layers on {result.device}: {size}"
    print_report(title, ("Route", "GB/s", "ms", "Range"), rows, notes)
