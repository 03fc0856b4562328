"""Strategies that damage a valid input. HISPARSE_FUZZ_TIMES=100 makes every run a hundred times longer."""

import copy
import os
from contextlib import contextmanager

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from hisparse.errors import HisparseError

EDGES = [None, True, False, 0, 1, -1, 2, 3, 255, 1024, 1 << 20, 1 << 31, 1 << 63, 1 << 64, 10**400]
EDGES += [0.5, -0.0, 5e-324, 1 + 1e-15, 1e30, 1e308, float("inf"), float("nan")]
EDGES += [
    "",
    "1",
    "nan",
    "1e999",
    "\0",
    "\n",
    "\ud800",
    "..",
    "../x",
    "/",
    "é" * 300,
    [],
    {},
    [[]],
    [-1],
    {"\ud800": 1},
]
_EDGE = st.sampled_from(EDGES)
_VALUE = _EDGE | _EDGE.map(lambda edge: [edge]) | st.integers(-2, 300) | st.floats() | st.text(max_size=4)
_REMOVED = object()


def examples(count):
    return settings(
        max_examples=count * int(os.environ.get("HISPARSE_FUZZ_TIMES", 1)),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def changed_values(valid, kept=()):
    """Copies of a JSON value with up to three parts replaced or removed. Keys in `kept` stay as they are."""

    def change(changes):
        value = copy.deepcopy(valid)
        for (*parents, last), new in sorted(changes, key=lambda change: -len(change[0])):
            parent = value
            for key in parents:
                parent = parent[key]
            if new is _REMOVED and isinstance(parent, dict):
                parent.pop(last, None)
            else:
                parent[last] = None if new is _REMOVED else new
        return value

    places = st.sampled_from([place for place in _places(valid) if place[-1] not in kept])
    return st.lists(st.tuples(places, _VALUE | st.just(_REMOVED)), min_size=1, max_size=3).map(change)


def changed_bytes(valid):
    """Copies with up to three places overwritten, inserted into or cut out."""

    def change(changes):
        data = bytearray(valid)
        for at, new, cut in changes:
            data[at : at + (len(new) if cut is None else cut)] = new
        return bytes(data)

    new = st.binary(max_size=4) | st.sampled_from(
        [b"\xff" * 4, b"\0" * 4, b"\x7f", b"-", b"9" * 20, b'"', b"["]
    )
    cuts = st.none() | st.sampled_from([0, 1, 8, len(valid)])
    return st.lists(st.tuples(st.sampled_from(range(len(valid))), new, cuts), min_size=1, max_size=3).map(
        change
    )


@contextmanager
def accepted_or_refused():
    """Any error but one of ours, of one short line, fails the test."""
    try:
        yield
    except HisparseError as error:
        assert 0 < len(str(error)) < 4100 and "\n" not in str(error)


def _places(value):
    """The path to every part, but to only the first few items of a long list."""
    parts = (
        value.items() if isinstance(value, dict) else enumerate(value[:4]) if isinstance(value, list) else ()
    )
    for key, part in parts:
        yield (key,)
        yield from ((key, *place) for place in _places(part))
