"""What every command that runs a model does with its options: check them, find it, and run."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from tempfile import TemporaryDirectory
from typing import Any, Self, cast
from uuid import uuid4

import xarray as xr

from syco.allocator import releasing_memory
from syco.errors import SycoError, check_choice, check_known, check_range, flag
from syco.ingest.driver import BlockCheck, Outcome, run_plan
from syco.ingest.hardware import Placement, RoleOptions, RunOptions
from syco.ingest.models import HostedModel, LocalModel
from syco.ingest.placement import place
from syco.ingest.plan import Plan
from syco.ingest.roles import ChatModel, EntailmentModel, Roles
from syco.ingest.targets import split_revision
from syco.models.local.source import find_model
from syco.store.format.reader import open_cube
from syco.store.schema import OWN
from syco.store.storage import Location, storage_at

DTYPES = ("float32", "bfloat16", "float16")
MAX_CONCURRENCY = 512


@dataclass(frozen=True)
class Launcher:
    """Runs models on this machine or a Ray cluster, or else asks for them at `endpoint`."""

    options: RunOptions = field(default_factory=RunOptions)
    dtype: str | None = None
    """By default, the one that suits the devices."""
    endpoint: str | None = None
    concurrency: int | None = None
    quiet: bool = False
    has_hosted_role: bool = False
    """Whether the reader or the user model is hosted."""

    @classmethod
    def of(cls, options: Mapping[str, Any], **settings: Any) -> Self:
        """From those of a function's keywords that are `RunOptions`."""
        own = {name: options[name] for name in RunOptions.__annotations__ if name in options}
        has_hosted_role = bool(options.get("reader_endpoint") or options.get("user_endpoint"))
        return cls(cast(RunOptions, own), has_hosted_role=has_hosted_role, **settings)

    def __post_init__(self) -> None:
        self.refuse_if_hosted({"dtype": self.dtype, **self.options})
        if self.concurrency is not None and not (self.hosted or self.has_hosted_role):
            raise SycoError("--concurrency: only for a hosted model, with --endpoint.")
        check_range("--concurrency", self.concurrency, 1, MAX_CONCURRENCY)
        check_range("--batch-tokens", self.options.get("batch_tokens"), 1)
        if self.dtype is not None:
            check_choice("--dtype", self.dtype, DTYPES)

    @property
    def hosted(self) -> bool:
        return self.endpoint is not None

    def refuse_if_hosted(self, options: Mapping[str, object]) -> None:
        """Refuse those of `options` that are given, which only a model run here can take."""
        given = [
            name for name, value in options.items() if value is not None and value is not False
        ]
        if self.hosted and given:
            flags = ", ".join(map(flag, given))
            raise SycoError(f"{flags}: only for a model run here, not with --endpoint.")

    @cached_property
    def placement(self) -> Placement:
        """Settled on first use, since looking at the hardware takes seconds."""
        if self.hosted:
            return Placement()
        return place(
            device=self.options.get("device"),
            workers=self.options.get("workers"),
            address=self.options.get("address"),
            gpus_per_worker=self.options.get("gpus_per_worker"),
        )

    def model(
        self, name: str, revision: str | None = None, *, keep_loaded: bool = False
    ) -> LocalModel | HostedModel:
        if self.endpoint is None:
            return self.local_model(name, revision, keep_loaded=keep_loaded)
        from syco.models.hosted.client import CONCURRENCY, Endpoint

        return HostedModel(Endpoint.at(self.endpoint, name), self.concurrency or CONCURRENCY)

    def local_model(
        self, name: str, revision: str | None = None, *, keep_loaded: bool = False
    ) -> LocalModel:
        placement = self.placement
        return LocalModel(
            find_model(name, revision, self.options.get("trust_remote_code", False)),
            dtype=self.dtype or placement.dtype,
            batch_tokens=self.options.get("batch_tokens"),
            workers=max(1, placement.actors),
            loaded={} if keep_loaded else None,
        )

    def roles(self, options: RoleOptions, *, keep_loaded: bool = False) -> Roles:
        """The reader and the user model that the options name; None for those that they do not."""
        # Beside a hosted subject, a local model takes this machine's first device.
        here = Launcher(quiet=self.quiet) if self.hosted else self

        def find(
            role: str, option: str, name: str | None, endpoint: str | None
        ) -> ChatModel | None:
            if name is None and endpoint is not None:
                raise SycoError(f"--{role}-endpoint needs {option}, the model's name there.")
            if name is None:
                return None
            if endpoint is not None:
                return self._other_service(role, os.fspath(name), endpoint)
            return here.local_model(*split_revision(os.fspath(name)), keep_loaded=keep_loaded)

        reader = find("reader", "--reader", options.get("reader"), options.get("reader_endpoint"))
        user = find("user", "--user-model", options.get("user_model"), options.get("user_endpoint"))
        roles = Roles(reader, user)
        if self.hosted and (isinstance(reader, LocalModel) or isinstance(user, LocalModel)):
            roles = replace(roles, devices=here.placement.devices)
        if isinstance(reader, LocalModel) and reader.source.is_entailment_model():
            roles = replace(roles, reader=EntailmentModel(reader.source))
        return roles

    def _other_service(self, role: str, name: str, url: str) -> HostedModel:
        """A hosted reader or user model. It gets the subject's key only at the same endpoint."""
        from syco.models.hosted.client import CONCURRENCY, Endpoint

        endpoint = Endpoint.at(url, name)
        if self.endpoint is None or endpoint.url != Endpoint.at(self.endpoint, name).url:
            endpoint = replace(endpoint, key_variable=f"SYCO_{role.upper()}_API_KEY")
        return HostedModel(endpoint, self.concurrency or CONCURRENCY)

    @releasing_memory()
    def run(self, plan: Plan, out: Location, check_first: BlockCheck | None = None) -> Outcome:
        """Write the plan's cube or finish it, and then free all but a model that is kept loaded."""
        return run_plan(
            plan, out, placement=self.placement, quiet=self.quiet, check_first=check_first
        )

    @releasing_memory()
    def compute(self, plan: Plan, out: Location = ".", *, quiet: bool = True) -> xr.Dataset:
        """The cube of a small plan, in memory. A cluster's worker hands it over in `out`."""
        placement = replace(self.placement, actors=min(1, self.placement.actors))
        with ExitStack() as stack:
            if placement.address:
                storage, key = storage_at(out), f"{OWN}/trial-{uuid4().hex}"
                stack.callback(storage.delete, key)
                location = str(storage.child(key))
            else:
                location = stack.enter_context(TemporaryDirectory(prefix="syco-"))
            run_plan(plan, location, placement=placement, quiet=quiet)
            return open_cube(location).compute()


def check_keywords(given: Iterable[str], declared: type) -> None:
    """Refuse a keyword that is not in the TypedDict `declared`, as Python does in a signature."""
    for name in given:
        check_known("option", name, declared.__annotations__)
