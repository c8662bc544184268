"""The Ray actors: keeping them busy, and replacing those that die."""

import os
import pickle
import textwrap
import threading
import time
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from syco.allocator import keep_freed_memory
from syco.errors import SycoError
from syco.ingest.hardware import Placement
from syco.ingest.ray.messages import Failed, Finished, Idle, RunRequest
from syco.ingest.ray.schedule import MAX_DEATHS, Schedule
from syco.ingest.worker import CONSTANTS, Constants, Event, Job, Notice, Report, Worker, Written

PATIENCE = 120.0
"""Seconds without a worker ready, after which the user is told what may be wrong."""


class Actor:
    """Runs a `Worker` on a thread, and carries its events out and its jobs in."""

    def __init__(self, payload: bytes, devices: tuple[str, ...], environment: dict[str, str]):
        # Before the plan is unpickled: torch reads its number of threads when it is imported.
        os.environ.update(environment)
        keep_freed_memory(256 << 20)
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._events: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._work, args=(payload, devices), daemon=True).start()

    def listen(self) -> list[Event | Idle | Failed]:
        """Wait for something to happen, and return all that has."""
        events = [self._events.get()]
        while not self._events.empty():
            events.append(self._events.get())
        return events

    def assign(self, job: Job | None) -> list[Event | Idle | Failed]:
        """Answer `Idle`, then listen. Given None, the worker ends its write and asks again."""
        self._jobs.put(job)
        return self.listen()

    def _work(self, payload: bytes, devices: tuple[str, ...]) -> None:
        try:
            plan, writer = pickle.loads(payload)
            worker = Worker(plan, writer, devices, self._events.put)
            while True:
                worker.work(iter(self._pull, None))
        except BaseException as error:
            self._events.put(Failed.of(error))

    def _pull(self) -> Job | None:
        self._events.put(Idle())
        return self._jobs.get()


def actor_class(kind: type[Actor], placement: Placement) -> Any:
    # Only a shared cluster needs its CPUs reserved, and there only if they do the work.
    cpus = placement.threads if placement.address and not placement.gpus else 0
    return ray.remote(num_cpus=cpus, num_gpus=placement.gpus, scheduling_strategy="SPREAD")(kind)


@dataclass
class _Member:
    """One place in the pool, which passes to a new actor when its actor dies."""

    number: int
    actor: Any
    call: Any
    """The one call in flight to the actor. None while it is idle and there is no job for it."""
    failed_starts: int = 0
    ready: bool = False
    idle: bool = False


class ActorPool:
    def __init__(self, request: RunRequest, report: Report) -> None:
        placement = request.placement
        self._report = report
        self._schedule = Schedule(request.jobs, placement.actors)
        self._actors = actor_class(Actor, placement)
        self._arguments = (ray.put(request.payload), placement.devices, request.environment)
        self._members = [self._start(number) for number in range(placement.actors)]

    def run(self) -> Finished | Failed:
        """Work until every job is done, or a worker fails."""
        last_ready = time.monotonic()
        while not self._schedule.finished:
            self._assign()
            calls = {member.call: member for member in self._members if member.call is not None}
            answered, _ = ray.wait(list(calls), timeout=PATIENCE / 4)
            if answered and (failure := self._receive(calls[answered[0]])):
                return failure
            if any(member.ready for member in self._members):
                last_ready = time.monotonic()
            elif time.monotonic() - last_ready > PATIENCE:
                self._report(
                    Notice("No worker is ready yet: the model is loading, or the cluster is busy.")
                )
        return Finished()

    def _start(self, number: int, failed_starts: int = 0) -> _Member:
        actor = self._actors.remote(*self._arguments)
        return _Member(number, actor, actor.listen.remote(), failed_starts)

    def _assign(self) -> None:
        for member in self._members:
            if member.call is not None:
                continue
            if not member.idle:
                member.call = member.actor.listen.remote()
                continue
            # A job of None tells it to finish the blocks that it holds.
            job = self._schedule.take(member.number)
            if job or self._schedule.holds(member.number):
                member.idle = False
                member.call = member.actor.assign.remote(job)

    def _receive(self, member: _Member) -> Failed | None:
        call, member.call = member.call, None
        try:
            events = ray.get(call)
        except ActorDiedError as error:
            self._replace(member, cause_of_death(error))
            return None
        except RayError:
            # The actor is out of reach, but may still be writing. Its jobs stay its own until
            # Ray confirms the death, by failing the next call.
            ray.kill(member.actor)
            member.idle = False
            return None
        for event in events:
            if isinstance(event, Failed):
                return event
            if isinstance(event, Idle):
                member.ready = member.idle = True
                continue
            if isinstance(event, Written):
                self._schedule.done(member.number, event.block)
            elif isinstance(event, Constants):
                self._schedule.done(member.number, CONSTANTS)
            self._report(event)
        return None

    def _replace(self, member: _Member, cause: str) -> None:
        failed_starts = 0 if member.ready else member.failed_starts + 1
        if failed_starts == MAX_DEATHS:
            raise SycoError(
                f"A worker died {MAX_DEATHS} times before it had loaded the model. Every node "
                "needs this version of syco, and memory for a model in each of its workers. "
                f"Ray says: {cause}"
            )
        self._schedule.died(member.number, cause)
        self._report(Notice(f"Worker {member.number + 1} died; a new one takes over its blocks."))
        self._members[member.number] = self._start(member.number, failed_starts)


def cause_of_death(error: Exception) -> str:
    """The end of Ray's account of a death, which opens with many lines of identifiers."""
    last = str(error).strip().splitlines()[-1]
    return textwrap.shorten(last.rpartition("Worker exit detail:")[2], 200)
