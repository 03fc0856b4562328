"""Runs the README's hisparse commands as they are written, in the current folder and from the PATH."""

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import httpx

README = Path(__file__).resolve().parent.parent / "README.md"


def open_dashboard_and_interrupt(command: list[str]) -> None:
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                print(line, end="", flush=True)
                if address := re.search(r"The dashboard is at (\S+)", line):
                    httpx.get(address[1], follow_redirects=True, trust_env=False).raise_for_status()
                    break
            else:
                sys.exit(f"{shlex.join(command)} ended before it served its page")
        finally:
            server.send_signal(signal.SIGINT)
        print(server.communicate()[1], end="")
    if server.returncode:
        sys.exit(f"{shlex.join(command)} ended with status {server.returncode}")


def main() -> None:
    examples = "".join(re.findall(r"```sh\n(.*?)```", README.read_text(), re.DOTALL))
    if not (lines := re.findall(r"^hisparse .*", examples, re.MULTILINE)):
        sys.exit("The README has no hisparse command.")
    for line in lines:
        print(f"$ {line}", flush=True)
        command = shlex.split(line, comments=True)
        if line.endswith("until Ctrl-C"):
            open_dashboard_and_interrupt(command)
        else:
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
