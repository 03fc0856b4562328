"""Runs the README's hisparse commands as they are written, in the current folder and from the PATH."""

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import httpx

README = Path(__file__).resolve().parent.parent / "README.md"


def load_page(client: httpx.Client) -> None:
    """With every file that it or its scripts name."""
    paths = ["/dashboard", "/dashboard/data"]
    for path in paths:
        text = client.get(path).raise_for_status().text
        names = re.findall(r'(?:="dashboard|from "\.)/(\w+\.\w+)"', text)
        paths += {f"/dashboard/{name}" for name in names}.difference(paths)


def chat(client: httpx.Client) -> None:
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "stream": True}
    reply = client.post("/v1/chat/completions", json=body).raise_for_status().text
    if not re.search(r'"finish_reason": ?"(length|stop)"', reply):
        sys.exit(f"The chat did not finish: {reply}")


def use_and_interrupt(command: list[str]) -> None:
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                print(line, end="", flush=True)
                if address := re.search(r"The dashboard is at (\S+)/dashboard", line):
                    with httpx.Client(base_url=address[1], timeout=60, trust_env=False) as client:
                        load_page(client)
                        if "serve" in command:
                            chat(client)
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
            use_and_interrupt(command)
        else:
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
