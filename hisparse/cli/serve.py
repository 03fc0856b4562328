"""`hisparse serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hisparse.cli import options
from hisparse.cli.engine_flags import EngineFlags, SamplingFlags
from hisparse.cli.groups import with_groups
from hisparse.cli.output import printable, start_logging, track
from hisparse.engine.engine import Engine
from hisparse.engine.settings import Role
from hisparse.errors import ConfigError
from hisparse.layout.builder import build_layout
from hisparse.layout.config import load_config
from hisparse.server.settings import CHAT_TOKENS, ServerSettings
from hisparse.transport.settings import LOOPBACK, ImportPath, TransferSettings
from hisparse.units import MIB


def _http(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="HTTP", **more)


def _transfer(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Prefill and decode", **more)


@with_groups
def serve(
    context: typer.Context,
    model: options.Checkpoint,
    *,
    host: Annotated[str, _http("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _http("0 is any free port.")] = 8000,
    api_key: Annotated[str | None, _http("That clients must send.", envvar="HISPARSE_API_KEY")] = None,
    served_model_name: Annotated[
        str | None, _http("The model's name in the API.", show_default="MODEL")
    ] = None,
    max_body_mib: Annotated[int, _http("The largest request body.", min=1, max=1024)] = 16,
    max_queue: Annotated[int, _http("The most unfinished completions.")] = 1024,
    max_connections: Annotated[int, _http("The most open connections.")] = 4096,
    drain_seconds: Annotated[int, _http("How long requests may go on after SIGTERM.")] = 30,
    log_requests: Annotated[bool, _http("Log each request's timings when it ends.")] = True,
    role: Annotated[Role, _transfer("Whether it exports prompts, imports them, or either.")] = "both",
    side_channel_host: Annotated[str, _transfer("At which decoders reach this worker.")] = "127.0.0.1",
    side_channel_port: Annotated[int, _transfer("0 is any free port.")] = 0,
    allow_peer: Annotated[
        list[str] | None,
        _transfer("An address, network or name to import from; may be repeated.", show_default="loopback"),
    ] = None,
    peer_secret: Annotated[str, _transfer("Shared by all workers.", envvar="HISPARSE_PEER_SECRET")] = "",
    import_path: Annotated[ImportPath, _transfer("READ through GPU slots, or into host memory.")] = "auto",
    checksums: Annotated[bool, _transfer("Check every chunk.")] = True,
    staging_slots: Annotated[int, _transfer("Slots in the staging ring.")] = 4,
    chunk_mib: Annotated[int, _transfer("The size of a slot.", min=1, max=1024)] = 64,
    transfer_seconds: Annotated[float, _transfer("The longest that an import may take.")] = 20,
    lease_seconds: Annotated[float, _transfer("How long an export waits for its decoder.")] = 120,
    max_context: Annotated[
        int | None,
        options.token_option("The most tokens of a prompt and its reply.", "the model's, up to 128K"),
    ] = None,
    sampling_flags: SamplingFlags,
    engine_flags: EngineFlags,
) -> None:
    """Serve a DeepSeek-V4 checkpoint over OpenAI's API. Sampling flags set its defaults."""
    from hisparse.server.run import check_ports, run_server  # Other commands need no HTTP library.

    source = context.get_parameter_source("max_tokens")
    reply_tokens = sampling_flags.max_tokens if source and source.name != "DEFAULT" else None
    names = (served_model_name,) if served_model_name else (model, Path(model).name)
    server = ServerSettings(
        model_names=tuple(map(printable, names)),
        host=host,
        port=port,
        api_key=api_key,
        max_body_bytes=max_body_mib * MIB,
        max_queue=max_queue,
        max_connections=max_connections,
        drain_seconds=drain_seconds,
        log_requests=log_requests,
        sampling=sampling_flags.sampling(),
        chat_tokens=reply_tokens or CHAT_TOKENS,
    )
    transfer = TransferSettings(
        host=side_channel_host,
        port=side_channel_port,
        allowed_peers=tuple(allow_peer or LOOPBACK),
        secret=peer_secret,
        path=import_path,
        checksums=checksums,
        slots=staging_slots,
        chunk_bytes=chunk_mib * MIB,
        timeout_seconds=transfer_seconds,
        lease_seconds=lease_seconds,
    )
    settings = engine_flags.settings(role=role, transfer=transfer, max_context=max_context)
    if reply_tokens:
        limit = max_context or settings.for_cache(build_layout(load_config(model))).max_tokens
        if reply_tokens >= limit:
            raise ConfigError(
                f"--max-tokens {reply_tokens:,} leaves no room for a prompt in --max-context {limit:,}"
            )
    check_ports(server, transfer)
    start_logging()
    with Engine(model, settings, track) as engine:
        run_server(engine, server)
