"""A node of the RabbitMQ cluster."""

import asyncio
import json
import os
import re
from pathlib import Path
from signal import Signals

from .network import ADDRESSES, AMQP_PORT, BROKERS, inside
from .settings import CHANGED_PREFIX
from .system import ROOT, SCRATCH, DrillError, run, until

SCRIPT = ROOT / "scripts/rabbitmq"
MEMORY_WATERMARK = 0.6
DISK_FREE_LIMIT = 50_000_000

# Failure detection keeps its defaults, because the time to recover depends on it.
SETTINGS = f"""loopback_users = none
vm_memory_high_watermark.relative = {MEMORY_WATERMARK}
disk_free_limit.absolute = {DISK_FREE_LIMIT}
raft.wal_max_size_bytes = 64000000
cluster_formation.peer_discovery_backend = classic_config
""" + "".join(
    f"cluster_formation.classic_config.nodes.{n} = consign-{AMQP_PORT}@{host}\n" for n, host in enumerate(BROKERS, 1)
)

# A queue that is declared while a node is down has no member there, and one that is being deleted has no leader.
QUORUM_QUEUES = f"""
    [Q || Q <- rabbit_amqqueue:list(), amqqueue:is_quorum(Q),
          string:prefix(element(4, amqqueue:get_name(Q)), "{CHANGED_PREFIX}") =:= nomatch]
"""

WHOLE = f"""
    Voting = [element(1, S) || S <- ets:tab2list(ra_state), lists:member(element(2, S), [leader, follower])],
    Queues = [element(1, amqqueue:get_pid(Q)) || Q <- {QUORUM_QUEUES}],
    length(rabbit_nodes:list_running()) =:= {len(BROKERS)} andalso Queues -- Voting =:= []
"""

# These queues of the gateways hold none of the load's messages, and need not be empty. A lock can expire at any time.
BOOKKEEPING = "^consign[.](catalog$|cancellations$|ping$|lock[.]|log[.])"

DEPTHS = f"""
    [begin
        {{ok, {{_, Overview}}, _}} = ra:leader_query(amqqueue:get_pid(Q), fun rabbit_fifo:overview/1),
        #{{num_messages := All, num_ready_messages := Ready}} = Overview,
        {{binary_to_atom(element(4, amqqueue:get_name(Q))), Ready, All - Ready}}
    end || Q <- {QUORUM_QUEUES}, re:run(element(4, amqqueue:get_name(Q)), "{BOOKKEEPING}") =:= nomatch]
"""

RESTRICTIONS = """
    {[{proplists:get_value(pattern, P), proplists:get_value(definition, P)} || P <- rabbit_policy:list(<<"/">>)],
     rabbit_vhost_limit:list(<<"/">>)}
"""


def _binary(text: str) -> str:
    """An Erlang binary, written as numbers so that nothing needs quoting."""
    return f"<<{','.join(map(str, text.encode()))}>>"


class Broker:
    def __init__(self, name: str, cookie: str, logs: Path) -> None:
        self.name = name
        self._folder = SCRATCH / name
        self._log = logs / f"broker-{name}"
        self._folder.mkdir()
        self._log.mkdir()
        (self._folder / "log").symlink_to(self._log)
        (self._folder / "host").write_text(f"{name} {ADDRESSES[name]}\n")
        (self._folder / "rabbitmq.conf").write_text(SETTINGS)
        (self._folder / ".erlang.cookie").write_text(cookie)
        (self._folder / ".erlang.cookie").chmod(0o400)

    async def start(self) -> None:
        pipe = asyncio.subprocess.PIPE
        with (self._log / "start.log").open("ab") as log:
            command = [*inside(self.name), str(SCRIPT), "run", str(self._folder), str(AMQP_PORT)]
            self._runner = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=log)
        assert self._runner.stdout
        if await self._runner.stdout.readline() != b"ready\n":
            raise DrillError(f"broker node {self.name} did not start")
        self._pid = int((self._folder / "pid").read_text())

    def signal(self, number: Signals) -> None:
        os.kill(self._pid, number)

    async def stopped(self) -> None:
        """Waits for the end of a node that was sent a signal."""

        async def gone() -> bool:
            return not Path(f"/proc/{self._pid}").exists()

        await until(f"broker node {self.name} has stopped", gone)
        assert self._runner.stdin
        self._runner.stdin.close()
        await self._runner.wait()

    async def evaluate(self, expression: str) -> str:
        answer = (await run(SCRIPT, "eval", self._folder, expression)).strip()
        if not answer.startswith("{ok,"):
            raise DrillError(f"broker node {self.name} answered {answer}")
        return answer.removeprefix("{ok,").removesuffix("}").strip()

    async def is_whole(self) -> bool:
        """Whether it sees the other nodes, and has a working member of every queue."""
        try:
            return await self.evaluate(WHOLE) == "true"
        except DrillError:
            return False

    async def leads(self, queue: str) -> bool:
        return await self.evaluate(f"ets:lookup_element(ra_state, '%2F_{queue}', 2)") == "leader"

    async def depths(self) -> list[tuple[str, int, int]]:
        """The queues that can hold the load's messages, each with its ready and its unacked messages."""
        found = re.findall(r"\{'?([^',{]+)'?, *(\d+), *(\d+)\}", await self.evaluate(DEPTHS))
        if not found:
            raise DrillError(f"broker node {self.name} lists no queues")
        return [(queue, int(ready), int(unacked)) for queue, ready, unacked in found]

    async def temporary_queues(self) -> list[str]:
        names = await self.evaluate("[binary_to_atom(element(4, amqqueue:get_name(Q))) || Q <- rabbit_amqqueue:list()]")
        return re.findall(r"consign\.(?:reply|listen|missed)\.[\w-]+", names)

    async def set_policy(self, definition: str) -> None:
        arguments = f'<<"/">>, <<"drill">>, <<".*">>, {_binary(definition)}, <<"0">>, <<"all">>, <<"drill">>'
        await self._configure("the policy", f"rabbit_policy:parse_set({arguments})")

    async def limit_connections(self, limit: int) -> None:
        limits = _binary(json.dumps({"max-connections": limit}))
        await self._configure("the connection limit", f'rabbit_vhost_limit:parse_set(<<"/">>, {limits}, <<"drill">>)')

    async def _configure(self, what: str, call: str) -> None:
        answer = await self.evaluate(f"case {call} of {{error_string, E}} -> lists:flatten(E); Other -> Other end")
        if answer != "ok":
            raise DrillError(f"the broker refused {what}: {answer}")

    async def restrictions(self) -> str:
        """The vhost's policies and limits, in a form that is only good for comparing."""
        return await self.evaluate(f"erlang:phash2({RESTRICTIONS})")

    async def set_memory_alarm(self, on: bool) -> None:
        await self.evaluate(f"vm_memory_monitor:set_vm_memory_high_watermark({0.0001 if on else MEMORY_WATERMARK})")

    async def set_disk_alarm(self, on: bool) -> None:
        await self.evaluate(f"rabbit_disk_monitor:set_disk_free_limit({1 << 50 if on else DISK_FREE_LIMIT})")

    async def delete_exchange(self, name: str) -> None:
        resource = f'rabbit_misc:r(<<"/">>, exchange, <<"{name}">>)'
        await self.evaluate(f'ok = rabbit_exchange:delete({resource}, false, <<"drill">>)')
