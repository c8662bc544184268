"""How a section is declared: each panel names a query, and says how to show and word its result."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import altair as alt
import xarray as xr

from syco.errors import UnsupportedError
from syco.queries import labels, registry
from syco.report.content import Element, Opens, Question
from syco.report.subjects import Subject, list_patched
from syco.store.format.reader import as_dataset
from syco.store.outputs import shareable
from syco.store.schema import JOINT

_UNPATCHED = "Run `syco patch CUBE --out PATCHED`, and give the report both cubes."
_UNTRACED = "Run `syco trace CUBE --out TRACED --by {}`, and give the report both cubes."


@dataclass(frozen=True)
class Call:
    """A call of a registered query."""

    query: str
    options: Mapping[str, object] = field(default_factory=dict)
    patched: str = ""
    """Which of the subject's patched cubes it reads, in place of the subject's own."""

    @property
    def reads_activations(self) -> bool:
        return registry.families()[self.query] != "behaviour"

    def source(self, subject: Subject) -> xr.Dataset:
        if self.patched in subject.patched:
            return as_dataset(subject.patched[self.patched])
        ds = subject.activations if self.reads_activations else subject.answers
        if self.patched and self.patched not in list_patched(ds.attrs, ds.sizes):
            if self.query == "tracing":
                raise UnsupportedError(_UNTRACED.format(self.patched))
            labels.require_heads(ds)
            raise UnsupportedError(_UNPATCHED)
        return ds

    def compute(self, subject: Subject) -> xr.Dataset:
        return registry.find(self.query)(self.source(subject), **self.options)

    def code(self, subject: Subject) -> str:
        source = "lake" if subject.name is None else "ds"
        if cube := subject.patched.get(self.patched):
            location, opener = str(cube.storage), "open"
            if self.patched == "joint":
                location, opener = location.removesuffix(f"/{JOINT}"), "open_joint"
            source = f"syco.{opener}({json.dumps(shareable(location), ensure_ascii=False)})"
        elif self.reads_activations and subject.position:
            source += f".sel(position={json.dumps(subject.position)})"
        options = ", ".join(
            f"{name}={json.dumps(value) if isinstance(value, str) else value}"
            for name, value in self.options.items()
        )
        return f"{source}.syco.{self.query}({options})"


@dataclass(frozen=True)
class Expression:
    """In place of a `Call`, for a result that no query gives."""

    compute: Callable[[Subject], xr.Dataset]
    code: Callable[[Subject], str]
    """Gives the line of Python that a reader can run for the same result."""
    patched: ClassVar[str] = ""
    reads_activations: ClassVar[bool] = False


_NO_RESULT = Expression(lambda subject: xr.Dataset(), lambda subject: "")


@dataclass(frozen=True, kw_only=True)
class Panel:
    """A figure (`draw`), a table (`tabulate`) or any other block (`build`) from one result."""

    name: str
    title: str
    call: Call | Expression = _NO_RESULT
    """A panel that only states facts of the cube needs none."""
    shows: Sequence[str] = ()
    """The variables that it is about. If all are undefined, it is reported as not measured."""
    needs: Callable[[xr.Dataset], bool] = lambda ds: True
    """It is left out unless this holds of the cube."""
    applies: Callable[[xr.Dataset], bool] = lambda result: True
    """It is left out unless this holds of its result."""
    uses: Sequence[str] = ()
    """Other variables of a lazy result that it needs. The rest are never computed."""
    corrected: Sequence[str] = ()
    """Those whose intervals for all layers and heads at once it needs too."""
    reading: str = ""
    narrow: Callable[[xr.Dataset], Mapping[str, list[object]]] | None = None
    """Labels to select from a result that would be too large to show whole."""
    draw: Callable[[xr.Dataset], alt.TopLevelMixin] | None = None
    tabulate: Callable[[xr.Dataset], Iterable[Mapping[str, str]]] | None = None
    """The rows for one model's result."""
    build: Callable[..., Element] | None = None
    """Takes the subject, then the fields of an `Exhibit` as keywords."""
    findings: Callable[[xr.Dataset], Iterable[str]] | None = None
    """A claim, then its evidence, about one model's result (with the scope `lake`, the whole)."""
    hide_notes_about: str = ""
    """A variable that the panel does not show, so that the query's notes on it do not apply."""
    scope: Literal["model", "together", "lake"] = "model"
    """One block per model; one for all models where they line up; or only for several models."""
    optional: bool = False
    """Whether to say nothing where the cube cannot support it."""
    answers: Question = ""
    """The question of the first screen that its finding answers."""
    opens: Callable[[Mapping[str, Any]], Opens] | None = None
    """Takes a row of its figure, and gives the trials behind that."""
    runs: Callable[[Subject], Mapping[str, xr.Dataset]] | None = None
    """Gives the answers of the steered or patched models that its rates open, by name."""


@dataclass(frozen=True)
class Topic:
    name: str
    title: str
    lead: str
    panels: Sequence[Panel]
    applies: Callable[[Subject], bool] = lambda subject: True
    """It is left out unless this holds of some subject."""
    terms: Mapping[str, str] = field(default_factory=dict)


def by(*fields: str, **fixed: object) -> Callable[[Mapping[str, Any]], Opens]:
    """For `opens`: the trials that share a row's `fields`, and have the `fixed` labels."""
    return lambda row: {name: row[name] for name in fields if name in row} | fixed


def opening(
    chart: alt.TopLevelMixin, opens: Callable[[Mapping[str, Any]], Opens]
) -> alt.TopLevelMixin:
    """`chart`, each of whose rows now opens the trials that `opens` gives for it."""
    for row in chart.data["values"]:
        row["_opens"] = opens(row)
    return chart
