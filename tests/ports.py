"""Ports for programs that bind them some time after they are chosen."""

import itertools
import os
import random
import socket
from contextlib import suppress

_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
# This worker's own, and below the range from which the system picks, so that nothing takes one meanwhile.
_SHARE = range(20000 + _WORKER, 32000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
_PORTS = itertools.cycle(random.Random().sample(_SHARE, len(_SHARE)))


def free_port():
    """Not one given out lately: its program may not have bound it yet."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
