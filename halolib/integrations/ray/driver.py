"""The driver process: connect to Ray, deploy, and keep telling the supervisor where replicas are.

It is a process of its own because Ray takes over signals, starts threads, blocks while its head is
down, and in the end makes its drivers exit. None of that may reach a process that serves.
"""

import logging
import os
import re
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from halolib.cluster.wire import Address
from halolib.errors import HaloError
from halolib.escaping import escape
from halolib.integrations.ray import runtime
from halolib.integrations.ray.application import Application
from halolib.integrations.ray.deployment import EngineReplica, Member, deploy
from halolib.integrations.ray.messages import Connect, Connected, Deploy, Deployed, Leave, Report
from halolib.integrations.ray.session import kill_session
from halolib.server.lifecycle.logs import show_logs
from halolib.system.processes import exit_with_the_parent

log = logging.getLogger("halolib")
_ROUND_S, _ANSWER_S = 0.5, 2.0
# For how many rounds a replica that gives no answer stays listed. It is counted in rounds, not on a
# clock, since none ends while Ray's head is down, and the replicas serve all the same.
_LISTED_ROUNDS = 6
_PATIENT_ROUNDS = 10  # before another host's failed change is undone, so that it sees the failure


class Driver:
    def __init__(self, parent: Connection, *, local: bool) -> None:
        self._parent, self._local = parent, local
        self._good: Application | None = None  # the last of ours of which every replica ran
        self._pending: Application | None = None
        self._seen: dict[str, tuple[Address, int]] = {}  # with the round of its last answer
        self._round = self._failed_rounds = 0

    def run(self) -> None:
        order = self._parent.recv()
        if isinstance(order, Leave):
            return
        self._name = order.application.name
        self._handle = serve.get_deployment_handle(
            EngineReplica.__name__, self._name, _check_exists=False
        )
        while not isinstance(order, Leave):
            # Ray starts its controller again. Exiting now would take a local Ray's replicas along.
            with suppress(RayActorError):
                if order is not None:
                    self._begin(order)
                    order = None
                self._watch()
            if self._parent.poll(_ROUND_S):
                order = self._parent.recv()
        self._leave()

    def _begin(self, order: Deploy) -> None:
        if shortage := order.application.shortage(_cluster_gpus()):
            if self._local:
                self._parent.send(Deployed(shortage))
                return
            log.warning("%s", shortage)
        self._pending = order.application
        if order.replace or self._status() is None:
            self._deploy(order.application)

    def _deploy(self, application: Application) -> None:
        # On a cluster, a CPU keeps replicas off the nodes that offer none, such as the head.
        deploy(application, application.gpus_each(_cluster_gpus()), cpus=0 if self._local else 1)

    def _status(self) -> Any:
        return serve.status().applications.get(self._name)

    def _watch(self) -> None:
        status = self._status()
        state = status.status if status else None
        self._failed_rounds = self._failed_rounds + 1 if state == "DEPLOY_FAILED" else 0
        known = set(self._seen)  # front ends have had a round in which to reach these
        members = self._members() if (running := _count(status, "RUNNING")) else []
        addresses = self._addresses(members)
        heard = len(addresses) >= running or self._round > _LISTED_ROUNDS
        sure = heard and status is not None and not _count(status, "RECOVERING")
        self._parent.send(Report(addresses, sure))
        if (
            state == "RUNNING"
            and self._pending
            and sum(m.name in known for m in members) >= running
        ):
            self._good, self._pending = self._pending, None
            self._parent.send(Deployed())
        elif state == "DEPLOY_FAILED" and (self._pending or self._failed_rounds > _PATIENT_ROUNDS):
            if self._pending:
                self._parent.send(Deployed(_cause_of(status)))
            self._pending, self._failed_rounds = None, 0
            if self._good:
                self._deploy(self._good)
        elif state is None and (wanted := self._pending or self._good):
            log.warning("Ray Serve no longer has the replicas; deploying them again")
            self._deploy(wanted)

    def _addresses(self, answers: list[Member]) -> dict[str, Address]:
        self._round += 1
        self._seen |= {member.name: (member.address, self._round) for member in answers}
        oldest = self._round - _LISTED_ROUNDS
        self._seen = {name: seen for name, seen in self._seen.items() if seen[1] > oldest}
        return {name: address for name, (address, _) in self._seen.items()}

    def _members(self) -> list[Member]:
        try:
            asked = self._handle.broadcast("describe")
            answers = asked.results(timeout_s=_ANSWER_S, return_exceptions=True)
        except (RayServeException, TimeoutError):  # there is none just now
            return []
        return [answer for answer in answers if isinstance(answer, Member)]

    def _leave(self) -> None:
        time.sleep(_ROUND_S)  # for the replicas to see that our front ends have gone
        members = self._members() if (running := _count(self._status(), "RUNNING")) else []
        if len(members) < running or any(member.front_ends for member in members):
            log.info("the replicas stay, since another server may be using them")
        else:
            serve.delete(self._name, _blocking=False)


def _cluster_gpus() -> float:
    return float(ray.cluster_resources().get("GPU", 0))


def _count(status: Any, state: str) -> int:
    deployments = status.deployments.values() if status else ()
    return sum(deployment.replica_states.get(state, 0) for deployment in deployments)


def _cause_of(status: Any) -> str:
    """Why the replicas cannot start. Ray Serve's message holds a traceback, which ends in that."""
    text = "\n".join(deployment.message for deployment in status.deployments.values())
    ours = re.findall(rf"\b{HaloError.__name__}: (.+)", text)
    return f"a replica cannot start: {ours[-1] if ours else escape(text or status.message)}"


def main(descriptor: int) -> None:
    exit_with_the_parent(lambda: kill_session(os.getpid()))
    show_logs()
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    with Connection(descriptor) as parent, suppress(EOFError, ConnectionError):
        where: Connect = parent.recv()
        try:
            if where.address is None:
                runtime.start_local(where.folder, where.gpus)
            else:
                runtime.join(where.address)
        except HaloError as error:
            parent.send(HaloError(str(error)))
            return
        runtime.start_serve()
        parent.send(Connected(runtime.stream_key()))
        Driver(parent, local=where.address is None).run()
