"""Runs the command line, with a fault in the middle of the next transfer whenever a file names one."""

import os
import signal
import sys
from pathlib import Path

from hisparse.cli.main import main
from hisparse.transport.ring import Slot

if __name__ == "__main__":
    order, honest, chunks = Path(sys.argv[1]), Slot.checksum, 0

    def checksum(slot, size):
        global chunks
        value = honest(slot, size)
        if order.exists() and (chunks := chunks + 1) % 2 == 0:
            fault = order.read_text()
            order.unlink()
            if fault == "corrupt":
                slot._memory[size // 2] ^= 1
                slot._memory[0].item()
            else:
                os.kill(os.getpid(), signal.Signals[fault])
        return value

    Slot.checksum = checksum
    sys.exit(main(sys.argv[2:]))
