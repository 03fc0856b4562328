"""Describes the API of whichever hisparse is importable, so that two releases can be compared.

A description maps a name to its parameters if it can be called, and otherwise to a text.
"""

import importlib
import inspect
import operator
import typing
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import msgspec
import typer

import hisparse
from hisparse.cli.main import main
from hisparse.metrics.collector import EngineCollector
from hisparse.metrics.dashboard.watch import Watch
from hisparse.server.app import make_app
from hisparse.server.settings import ServerSettings

_PLAIN = (bool, int, float, str, tuple, type(None))


def imported(name):
    module, _, member = name.rpartition(".")
    return getattr(importlib.import_module(module), member)


def live_objects(engine):
    """By the names that their members are listed under. Some members exist only on an instance."""
    completion = engine.submit([5, 6])
    engine.abort(completion.id)
    cache = engine.cache
    cache.admit("a", 8)
    return {
        "Engine": engine,
        "KVManager": cache,
        "Layout": cache.layout,
        "LayerCache": hisparse.LayerCache,
        "RowStore": hisparse.RowStore,
        "Step": cache.begin_step({"a": 1}),
        "Completion": completion,
        "Metrics": engine.metrics(),
        "Engine.status()": engine.status(),
        "KVManager.stats()": cache.stats(),
        "KVManager.stats().pools[]": cache.stats().pools["gpu"],
        "KVManager.stats().reads[]": next(iter(cache.stats().reads.values())),
        "CacheSettings": cache.settings,
        "EngineSettings": engine.settings,
        "TransferSettings": hisparse.TransferSettings(),
        "Sampling": hisparse.Sampling(),
        "Ticket": hisparse.Ticket("127.0.0.1", 1, "worker", "lease"),
        "CapacityError": hisparse.CapacityError("full", "gpu"),
        "TransferError": hisparse.TransferError("late", "timeout"),
    }


def member(owner, path):
    value = operator.attrgetter(path)(owner)
    return parameters(value) if inspect.isroutine(value) else "attribute"


def export(value, called):
    """Users make only some of the classes themselves."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return {"bases": [base.__name__ for base in value.__mro__[1:-2]]}
    return parameters(value) if called else "class"


def parameters(function):
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        traits = found[parameter.name] = _default(parameter.default is parameter.empty, parameter.default)
        if parameter.kind != parameter.KEYWORD_ONLY:
            traits["position"] = position
        if parameter.kind != parameter.POSITIONAL_ONLY:
            traits["keyword"] = True
    return {"parameters": found}


def commands():
    with mock.patch.object(typer.main, "get_command", side_effect=KeyError) as spy, suppress(KeyError):
        main([])
    return dict(_commands("hisparse", typer.main.get_command(*spy.call_args.args)))


def _commands(name, command):
    found, hints = {}, inspect.signature(command.callback).parameters if command.callback else {}
    for position, argument in enumerate(p for p in command.params if p.param_type_name == "argument"):
        found[f"argument {position + 1}"] = _flag(argument, hints)
    for option in (p for p in command.params if p.param_type_name == "option"):
        found |= dict.fromkeys([*option.opts, *option.secondary_opts], _flag(option, hints))
    yield name, {"parameters": found}
    for word, below in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", below)


def _flag(flag, hints):
    takes = (
        "nothing" if getattr(flag, "is_flag", False) else "many" if flag.multiple or flag.nargs < 0 else "one"
    )
    extras = {"variable": flag.envvar, "choices": _choices(hints[flag.name].annotation)}
    return _default(flag.required, flag.default) | {"takes": takes} | {k: v for k, v in extras.items() if v}


def _choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return [*typing.get_args(hint)]
    return [choice for inner in typing.get_args(hint) for choice in _choices(inner)]


def routes(engine):
    app = make_app(SimpleNamespace(engine=engine), ServerSettings(model_names=("m",)), Watch("w", list))
    return {f"{method} {route.path}": "route" for route in app.routes for method in sorted(route.methods)}


def metrics(engine):
    found = {}
    for family in EngineCollector(engine.metrics).collect():
        for sample in family.samples:
            found[sample.name] = f"{family.type} by ({', '.join(sorted(sample.labels))})"
    return found


def vllm_keys():
    settings = msgspec.inspect.type_info(imported("hisparse_vllm.settings.Settings"))
    transfer = next(field.type for field in settings.fields if field.encode_name == "transfer")
    return {"kv_connector_extra_config": _keys(settings), "transfer": _keys(transfer)}


def _keys(struct):
    found = {field.encode_name: _default(field.required, field.default) for field in struct.fields}
    for field in struct.fields:
        if isinstance(field.type, msgspec.inspect.LiteralType):
            found[field.encode_name]["choices"] = [*field.type.values]
    return {"parameters": found}


def _default(required, default):
    if required:
        return {"required": True}
    return {"default": repr(default)} if isinstance(default, _PLAIN) else {}
