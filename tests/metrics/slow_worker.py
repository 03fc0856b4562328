"""Runs the command line with steps that take as many more seconds as a file says."""

import sys
import time
from pathlib import Path

from hisparse.cli.main import main
from hisparse.models.deepseek_v4.model import Model

if __name__ == "__main__":
    order, honest = Path(sys.argv[1]), Model.next_logits

    def slowly(*arguments, **options):
        time.sleep(float(order.read_text() or 0))
        return honest(*arguments, **options)

    Model.next_logits = slowly
    sys.exit(main(sys.argv[2:]))
