"""Runs the `sh` blocks of the README and the getting-started pages, and checks the outputs that they show.

- A page's blocks run in order, as in one terminal.
- Each command must succeed. `<!-- not run -->` on the line before a block skips it.
- Lines that start with `#` straight after a command are lines that it prints, on either stream. In them `…` stands for
  any text, and takes with it the hex digits before it; a line with `,…` may leave out fields after any comma. After a
  blank line, or at the top of a block, they are remarks.
- `scripts/dev`, and a command that ends in `&`, go on until the test ends.
- `consign serve` gets Ctrl-C once it is ready. So does `consign work` with no `--until-empty` or `--max`, once it has
  printed what is shown.
- The gateway is written as 127.0.0.1:8470, and moved to a free port. No other address may appear.
- `cargo build`, `cargo install` and `scripts/test` do nothing. `consign` and `target/*/consign` are `$CONSIGN`.
"""

import os
import re
import signal
import subprocess
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path

import pytest

from support import BARE_ENV, CONSIGN, ROOT, Background, three_free_ports, wait_for

ADDRESS = "127.0.0.1:8470"
STAND_INS = {
    "bin/cargo": 'case $1 in build | install) ;; *) echo "this test does not run cargo $1" >&2; exit 1 ;; esac',
    "clone/scripts/test": "",
}


@dataclass
class Command:
    text: str
    shown: list[str] = field(default_factory=list)


def is_whole(text):
    parsed = subprocess.run(["bash", "-n"], input=text, capture_output=True, text=True)
    return not (parsed.stderr or text.endswith("\\"))


def commands(markdown):
    for skipped, language, block in re.findall(
        r"^(<!-- not run -->\n+)? *```(\w*)\n(.*?)^ *```$", markdown, re.M | re.S
    ):
        assert language not in ("", "bash", "console", "shell"), f"mark this block as sh, or as text:\n{block}"
        if skipped or language != "sh":
            continue
        found, text = [], ""
        for line in block.splitlines():
            if not text and line.lstrip().startswith("#"):
                if found and found[-1]:
                    found[-1].shown.append(line.lstrip()[1:].strip())
            elif not text and not line.strip():
                found.append(None)
            elif is_whole(text := f"{text}\n{line}" if text else line):
                found.append(Command(text.strip()))
                text = ""
        assert not text, f"this command never ends:\n{text}"
        yield from filter(None, found)


def check_addresses(text):
    assert not re.search(r"://|:8470|localhost", re.sub(f"(http://)?{re.escape(ADDRESS)}", "", text)), (
        f"write the gateway as {ADDRESS}, and name no other address: {text}"
    )


def shows(shown, output):
    def pattern(line):
        exact = ".*".join(map(re.escape, re.split(r"(?:\b[0-9a-f]+)?…", " ".join(line.split()))))
        return exact.replace(",", ",(.*,)?") if ",…" in line else exact

    lines = [" ".join(line.split()) for line in output.splitlines()]
    return all(any(re.fullmatch(pattern(wanted), line) for line in lines) for wanted in shown if wanted)


def is_ready(port):
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", "/readyz?broker=default")
        return connection.getresponse().status == 200
    return False


def interrupt(running):
    if running.process.poll() is None:
        running.signal(signal.SIGINT)
    assert running.wait() == 0, "Ctrl-C did not stop it cleanly"


class Terminal(ExitStack):
    """Keeps variables and files from one command to the next."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.port = folder, three_free_ports()
        self.amqp_port = next(port for port in iter(three_free_ports, None) if abs(port - self.port) > 2)
        self.address = f"127.0.0.1:{self.port}"
        links = {f"{name}/consign": CONSIGN for name in ("bin", "clone/target/debug", "clone/target/release")}
        links |= {f"clone/{name}": ROOT / name for name in ("config", "examples", "proto")}
        for name in (*links, *STAND_INS):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, target in links.items():
            (folder / name).symlink_to(Path(target).resolve())
        for name, script in STAND_INS.items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
        self.env = {"PATH": f"{folder}/bin:{BARE_ENV['PATH']}", "CONSIGN_URL": f"http://{self.address}"}
        # For `consign check` and `serve`. The reader's own broker is played by that of scripts/dev.
        self.env["CONSIGN__LISTEN"] = f"127.0.0.1:{self.port + 1}"
        self.env["CONSIGN__BROKERS__DEFAULT__URLS"] = f"amqp://guest:guest@127.0.0.1:{self.amqp_port}/%2f"

    def dev(self):
        ports = {"PORT": str(self.port), "AMQP_PORT": str(self.amqp_port)}
        env = {name: value for name, value in os.environ.items() if not name.startswith("CONSIGN__")}
        env |= ports | {"CONSIGN": CONSIGN, "CARGO_TARGET_DIR": str(self.folder / "target")}
        dev = self.enter_context(Background(ROOT / "scripts/dev", env=env))
        # Its children have process groups of their own, so only it can stop them.
        self.callback(interrupt, dev)
        # Longer than scripts/rabbitmq gives a node to start.
        dev.wait_for("its greeting", lambda: f"Consign is at http://{self.address}" in dev.stdout, seconds=180)

    def start(self, script):
        bash = ("bash", "-aeo", "pipefail", "-c", script)
        return self.enter_context(Background(*bash, env=self.env, cwd=self.folder / "clone"))

    def run(self, command):
        if re.fullmatch(r"scripts/dev\s*(#.*)?", command.text):
            self.dev()
            return
        check_addresses(command.text)
        text, *shown = (line.replace(ADDRESS, self.address) for line in (command.text, *command.shown))
        subcommand = re.match(r"(?:\S*\bconsign (\w+))?", text)[1]
        detached = re.search(r"&\s*(#.*)?$", text)
        bounded = re.search(r"\s(--until-empty|--max|-n)\b", text.partition(" -- ")[0])
        endless = not detached and (subcommand == "serve" or (subcommand == "work" and not bounded))
        variables = self.folder / "variables"
        running = self.start(f"exec {text}" if endless else f"{text}\nenv -0 >'{variables}'")

        def has_shown():
            return shows(shown, f"{running.stdout}\n{running.stderr}")

        if subcommand == "serve":
            (wait_for if detached else running.wait_for)("it to be ready", lambda: is_ready(self.port + 1))
        if endless:
            assert shown or subcommand == "serve", "show a line that it prints, so that the test knows when to stop"
            running.wait_for(f"the output {shown}", has_shown)
            interrupt(running)
            return
        assert running.wait() == 0, f"{text} failed"
        if detached:
            wait_for(f"the output {shown}", has_shown)
        assert has_shown(), f"the README shows {shown} for {text}"
        # curl succeeds whatever the status.
        assert shown or '"retryable":' not in running.stdout, f"the gateway answered {text} with an error"
        self.env = dict(pair.split("=", 1) for pair in variables.read_text().split("\0") if pair)


def follow(markdown, folder):
    found = list(commands(markdown))
    assert any(command.shown for command in found)
    with Terminal(folder) as terminal:
        for command in found:
            terminal.run(command)


GUIDES = "publishing", "consuming", "catalog", "ordering", "requests", "broadcasts", "push", "queue-limits", "schedules"


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in GUIDES)])
def test_a_page_works_as_written(tmp_path, page):
    follow((ROOT / page).read_text(), tmp_path)


def test_the_conventions(tmp_path):
    markdown = r"""
<!-- not run -->
```sh
false
```

```sh
# A remark.
cargo build && consign --version
a=\
'id 77f done'
(until [ -e go ]; do sleep 0.05; done; echo "$a" >out) &
touch go; until [ -s out ]; do sleep 0.05; done; cat out
# id 01a… done
echo a,b,c,d
# a,c,…

# Another remark.
```
"""
    follow(markdown, tmp_path)


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("echo id 77f done\n# id 01a… lost", "the README shows"),
        ("echo a,b,c\n# a,c", "the README shows"),
        ("false | echo a\n# a", "failed"),
        ("""echo '{"retryable":false}'\necho a\n# a""", "with an error"),
        ("echo localhost:8470\n# …", "no other address"),
    ],
)
def test_a_wrong_readme_fails(tmp_path, block, complaint):
    with pytest.raises(AssertionError, match=complaint):
        follow(f"```sh\n{block}\n```", tmp_path)
