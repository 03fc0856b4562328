"""Asks the UCX that NIXL has loaded for its transports. NIXL has no call for that, and ships no ucx_info."""

import ctypes
import re
import tempfile
from pathlib import Path

_FIELD_FEATURES, _FEATURE_RMA = 1, 2  # From ucp.h. The mask and the features begin `ucp_params_t`.


def ucx_transports() -> dict[str, list[str]]:
    """The devices of each transport that UCX's settings allow. Empty if no UCX is loaded or it cannot start.

    It makes a context but no worker, so nothing listens.
    """
    if not (loaded := re.search(r"/.*/libucp[-.].*", Path("/proc/self/maps").read_text())):
        return {}
    ucp, libc, context = ctypes.CDLL(loaded[0]), ctypes.CDLL(None), ctypes.c_void_p()
    major, minor, release = (ctypes.c_uint() for _ in range(3))
    ucp.ucp_get_version(*map(ctypes.byref, (major, minor, release)))
    params = (ctypes.c_uint64 * 64)(_FIELD_FEATURES, _FEATURE_RMA)
    libc.fopen.restype = ctypes.c_void_p
    with tempfile.NamedTemporaryFile("r") as report:
        if ucp.ucp_init_version(major, minor, params, None, ctypes.byref(context)) & 0xFF:
            return {}
        if stream := ctypes.c_void_p(libc.fopen(report.name.encode(), b"w")):
            ucp.ucp_context_print_info(context, stream)
            libc.fclose(stream)
        ucp.ucp_cleanup(context)
        transports: dict[str, list[str]] = {}
        for transport, device in re.findall(r"resource \d+.* (\w+)/(\S+)", report.read()):
            transports.setdefault(transport, []).append(device)
    return transports
