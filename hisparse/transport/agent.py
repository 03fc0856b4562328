"""All use of NIXL: one agent over UCX, the memory registered with it, and READs.

It uses NIXL's bindings, because the `nixl_agent` wrapper makes the progress thread spin on a whole core.
"""

import logging
import os
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hisparse.errors import ConfigError, TransferError, first_line
from hisparse.transport.deadline import Deadline
from hisparse.transport.extents import BORDER_BYTES

# A peer that has died keeps its GPU ring alive until we forget it. One that lives is simply met again.
IDLE_PEER_SECONDS = 300
_REGISTRATION_BYTES = 16 * BORDER_BYTES
_IDLE_WAKE_MICROSECONDS = 10_000
_EAGER_POLLS, _POLL_SECONDS = 30, 20e-6
# Where no transport can READ, as over TCP, UCX has the owner of the memory send it. That process aborts if
# the reader has gone meanwhile. Without this protocol such a READ fails at once, and the owner does nothing.
_NO_EMULATED_READS = "PROTOS=^get/am/bcopy"


class Region(NamedTuple):
    """Registered memory of some agent. `gpu` is -1 for host memory. A peer's comes with its `metadata`."""

    agent: str
    address: int
    gpu: int
    metadata: bytes = b""


class Agent:
    """Safe to use from several threads. With `loopback`, UCX listens on no other network device."""

    def __init__(self, loopback: bool, reads_peers: bool = False) -> None:
        if torch.cuda.is_available():  # Or else UCX reads another process's GPU memory through sockets.
            os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        os.environ.setdefault("UCX_LOG_FILE", "stderr")
        nixl = self._nixl = _import_nixl()
        self.name = uuid.uuid4().hex
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_WAKE_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._lock = threading.RLock()
        self._reads: Counter[str] = Counter()  # In flight, by peer.
        self._last_used: dict[str, float] = {}
        with _translated("start UCX"):
            self._agent = nixl.nixlAgent(self.name, config)
            # UCX_NET_DEVICES and UCX_PROTOS in the environment override these.
            options = ["NET_DEVICES=lo"] * loopback + [_NO_EMULATED_READS] * reads_peers
            self._agent.createBackend("UCX", {"engine_config": ",".join(options)} if options else {})
        # After the agent, so that UCX has stopped by the time that this memory is collected.
        self._registered: dict[int, tuple[Tensor, Any]] = {}

    def register(self, memory: Tensor) -> Region:
        """Registers flat uint8 memory once, and keeps it alive until `close`."""
        region = Region(self.name, memory.data_ptr(), memory.get_device())
        with self._lock, _translated("register memory"):
            if region.address not in self._registered:
                pieces = memory.split(_REGISTRATION_BYTES)
                descriptors = [(piece.data_ptr(), len(piece), max(region.gpu, 0), "") for piece in pieces]
                listed = self._nixl.nixlRegDList(self._kind(region), descriptors)
                self._agent.registerMem(listed, [])
                self._registered[region.address] = (memory, listed)
        return region

    def metadata(self) -> bytes:
        """What a peer needs in order to read the memory that is registered now."""
        with _translated("describe itself"):
            return self._agent.getLocalMD()

    def forget(self, name: str) -> None:
        """Disconnects from a peer, unless a READ from it is in flight."""
        with self._lock:
            if name in self._last_used and not self._reads[name]:
                del self._last_used[name], self._reads[name]
                if self._knows(name):
                    self._agent.invalidateRemoteMD(name)

    def read(self, source: Region, target: Region, copies: np.ndarray) -> "Read":
        """Starts the `copies` that `extents.pair` lists. NIXL refuses any outside the registered memory."""
        lists = []
        for region, offsets in ((target, copies[:, 1]), (source, copies[:, 0])):
            columns = [offsets + region.address, copies[:, 2], np.full(len(copies), max(region.gpu, 0))]
            lists.append(self._nixl.nixlXferDList(self._kind(region), np.stack(columns, axis=1)))
        with self._lock, _translated("start a READ"):
            if source.metadata:
                self._meet(source.agent, source.metadata)
            handle = self._agent.createXferReq(self._nixl.NIXL_READ, *lists, source.agent, "", [])
            self._count(source.agent, 1)
        return Read(self, source.agent, handle)

    def close(self) -> None:
        """Stops UCX. While a READ is in flight it stays, with its memory, since the peer may yet answer."""
        with self._lock:
            if self._agent is not None and not any(self._reads.values()):
                for _, listed in self._registered.values():
                    self._agent.deregisterMem(listed, [])
                self._agent = None
                self._registered.clear()

    def _meet(self, name: str, metadata: bytes) -> None:
        with _translated("connect to the peer"):
            if not self._knows(name) and self._agent.loadRemoteMD(metadata) != name.encode():
                raise TransferError("the peer's NIXL metadata is another worker's", "protocol")
            now = self._last_used[name] = time.monotonic()
            for other, used in list(self._last_used.items()):
                if now - used > IDLE_PEER_SECONDS:
                    self.forget(other)

    def _knows(self, name: str) -> bool:
        """NIXL itself forgets a peer whose connection broke."""
        nothing = self._nixl.nixlXferDList(self._nixl.DRAM_SEG)
        return self._agent.checkRemoteMD(name, nothing) == self._nixl.NIXL_SUCCESS

    def _kind(self, region: Region) -> Any:
        return self._nixl.DRAM_SEG if region.gpu < 0 else self._nixl.VRAM_SEG

    def _count(self, peer: str, change: int) -> None:
        with self._lock:
            self._reads[peer] += change
            self._last_used[peer] = time.monotonic()


class Read:
    """A READ cannot be called back: until `over`, its target may be written at any moment."""

    def __init__(self, agent: Agent, peer: str, handle: int) -> None:
        self._agent, self._peer, self._handle = agent, peer, handle
        self._error: TransferError | None = None
        self._over = False
        self._advance(agent._agent.postXferReq, "")

    @property
    def over(self) -> bool:
        if not self._over:
            self._advance(self._agent._agent.getXferStatus)
        return self._over

    def wait(self, deadline: Deadline) -> None:
        polls = 0
        while not self.over:
            deadline.left("a NIXL READ")
            # A READ between GPUs takes less time than the shortest sleep.
            time.sleep(_POLL_SECONDS if (polls := polls + 1) > _EAGER_POLLS else 0)
        if self._error:
            raise self._error

    def _advance(self, call: Any, *arguments: object) -> None:
        agent = self._agent
        try:
            with _translated("finish a READ"):
                if call(self._handle, *arguments) == agent._nixl.NIXL_IN_PROG:
                    return
        except TransferError as error:
            self._error = error
        self._over = True
        try:
            with _translated("release a READ"):
                agent._agent.releaseXferReq(self._handle)
        except TransferError as error:
            self._error = self._error or error
        agent._count(self._peer, -1)


def _import_nixl() -> Any:
    """On first use, because importing NIXL sets up logging, and sends it to standard output."""
    try:
        import nixl  # type: ignore[import-untyped]
    except ImportError as error:
        raise ConfigError(f"NIXL cannot be loaded: {first_line(error)}") from error
    logger = logging.getLogger("nixl")
    logger.handlers, logger.propagate = [], True
    return nixl


@contextmanager
def _translated(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # NIXL's errors share no base class.
        if not type(error).__name__.startswith("nixl"):
            raise
        raise TransferError(f"NIXL could not {action}: {first_line(error)}", "connection") from error
