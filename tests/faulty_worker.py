"""Runs the command line with the faults that files order, and logs what it releases as it ends."""

import signal
import sys
from pathlib import Path

from hisparse.cache.pools import Pools
from hisparse.cli.main import main
from hisparse.transport.exporter import Exporter
from hisparse.transport.importer import Importer
from hisparse.transport.ring import Slot
from tests.support import break_fetches


def break_transfers(order):
    """Whenever the file names a fault, the next transfer has it in its middle."""
    honest, chunks = Slot.checksum, 0

    def checksum(slot, size):
        nonlocal chunks
        value = honest(slot, size)
        if order.exists() and (chunks := chunks + 1) % 2 == 0:
            fault = order.read_text()
            order.unlink()
            if fault == "corrupt":
                slot._memory[size // 2] ^= 1
                slot._memory[0].item()
            else:
                # After os.kill, this thread would go on until the main one had taken the signal.
                signal.raise_signal(signal.Signals[fault])
        return value

    Slot.checksum = checksum


def report_release(kind, released=lambda self: True):
    honest = kind.close

    def close(self):
        honest(self)
        if released(self):
            print(f"Released {kind.__name__}", flush=True)

    kind.close = close


if __name__ == "__main__":
    order = Path(sys.argv[1])
    break_transfers(order)
    break_fetches(setattr, order.with_suffix(".fetch").exists)
    report_release(Exporter), report_release(Importer)
    report_release(Pools, lambda pools: not pools.host_rows.memory.close.alive)
    sys.exit(main(sys.argv[2:]))
