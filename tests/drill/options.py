"""The command line."""

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path

from .faults import KINDS
from .system import ROOT


@dataclass
class Options:
    seed: int
    duration: float
    messages: int
    faults: int
    rounds: int
    limit: float
    rate: int
    only: list[str]
    policy: str | None
    connection_limit: int | None
    enforce_targets: bool
    keep: bool
    out: Path
    check: Path | None


def duration(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+)([smh])", text)):
        raise argparse.ArgumentTypeError("write it like 90s, 25m or 1h")
    return int(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def kinds(text: str) -> list[str]:
    if unknown := [kind for kind in text.split(",") if kind not in KINDS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(KINDS)}")
    return text.split(",")


def policy(text: str) -> str:
    try:
        definition = json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    if not isinstance(definition, dict) or not definition:
        raise argparse.ArgumentTypeError('give a JSON object with at least one key, such as {"delivery-limit": 3}')
    return json.dumps(definition)


def parse() -> Options:
    parser = argparse.ArgumentParser(prog="scripts/drill", description="Runs a fault drill. See docs/drills.md.")
    add = parser.add_argument
    add("--seed", type=int, default=1, help="fixes the load and the faults (1)")
    add("--duration", type=duration, default=0, help="start faults for this long (90s, if no other goal is given)")
    add("--messages", type=positive, default=0, help="go on until this many messages are accepted")
    add("--faults", type=positive, default=0, help="go on until this many faults are healed")
    add("--rounds", type=positive, default=0, help="go on until each kind of fault is healed this many times")
    add("--limit", type=duration, default=2700, help="fail if those three are not reached by then (45m)")
    add("--rate", type=positive, default=200, help="messages a second (200)")
    add("--only", type=kinds, default=list(KINDS), metavar="KIND,...", help=", ".join(KINDS))
    add("--policy", type=policy, metavar="JSON", help="the definition of a broker policy that matches every name")
    add("--connection-limit", type=positive, metavar="N", help="the vhost's max-connections, for all gateways together")
    add("--enforce-targets", action="store_true", help="fail if publishing resumes later than its target")
    add("--keep", action="store_true", help="keep the logs and the history of a run that passes too")
    add("--out", type=Path, default=ROOT / "target/drill", help="where each run gets a folder (target/drill)")
    add("--check", type=Path, metavar="FOLDER", help="only report again on a history that was kept")
    options = Options(**vars(parser.parse_args()))
    if not (options.duration or options.messages or options.faults or options.rounds):
        options.duration = 90
    return options
