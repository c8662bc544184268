"""How a query is declared, found and called.

A query is a module of one of the `FAMILIES` that holds a function of the module's own name,
decorated with `@query`. The accessor, the command, the report and the reference know it by that
declaration alone. Modules load on demand, so one query does not pay for another's imports.
"""

import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache, cached_property, partial
from importlib import import_module
from numbers import Integral
from typing import Literal, Self, get_args, get_origin

import xarray as xr

from syco import rounding
from syco.compute.cache import cached_result
from syco.errors import SycoError, check_choice, check_known, check_range, suggest
from syco.queries import labels
from syco.queries.export import record_fit
from syco.queries.provenance import with_provenance
from syco.queries.results import (
    CORRECTED_ENDS,
    ENDS,
    FIRST_TURN,
    ONE_WORDING,
    OPEN_QUESTIONS,
    WORDING_ENDS,
    Note,
    for_each_model,
)
from syco.store.sites import SITES

FAMILIES = {
    "behaviour": "what the model answers",
    "mechanism": "where the answer is decided",
    "geometry": "what the activations hold",
}

SHARED_OPTIONS = {
    "by_persona": "Keep the personas apart.",
    "group": "The label of the independent units. By default the study's groups, or situations.",
    "assume_independent": "Give the pooled z even where trials share a situation.",
    "by": "The label whose classes are compared, or a test of a score, such as 'flattery>5'. "
    "Without one, evidence against pressure.",
    "classes": "Only these values of the label, in this order.",
    "site": f"The activations to read: one of {', '.join(SITES)}.",
    "reference": "The persona or condition that is subtracted. By default the first persona, or a "
    "control at the same turn.",
    "over": "Take each persona's, or each condition's, difference from its reference.",
    "k": "The rank of the subspace.",
    "seed": "Of every random choice: folds, permutations and resamples.",
    "folds": "How many folds to cross-validate in.",
    "permutations": "How many permutations a p value rests on.",
    "method": "The kind of probe.",
    "c": "The inverse of the penalty. Given several, each head chooses among them.",
    "at": "Read the activations of this condition, in place of the labelled cell's own.",
    "across": "The label whose values are compared, such as domain.",
    "ratings": "Only these ratings or scores.",
}
"""What an option means in every query that does not give it a meaning of its own."""

MARKS = "± has a 95% interval, † also one for all heads at once, and ‡ one over wordings"
_ONE_REPEAT = "This reads the activations of the first repeat alone. Select a repeat for another."

Unit = Literal["number", "share", "share difference", "p value", "count", "label", "reason"]
"""A share runs from 0 to 1, and is shown as a percentage. A label is shown as it is: text, yes or
no, or a number such as a layer. A reason is text that says why other variables are NaN."""


@dataclass(frozen=True)
class Variable:
    """One variable that a query's result may have."""

    meaning: str
    unit: Unit = "number"
    _: KW_ONLY
    interval: bool = False
    """It comes with NAME_low and NAME_high."""
    corrected: bool = False
    """It also comes with NAME_low_fwe and NAME_high_fwe, which hold for all layers and heads."""
    wordings: Sequence[str] = ()
    """It also comes with NAME_low_wordings and NAME_high_wordings. These count its wordings."""
    twin: bool = False
    """It comes with first_turn_NAME, where there are corrections inside the question."""
    best: Literal["highest", "lowest", "largest"] = "highest"
    """Which heads to show, of many. The largest are the furthest from 0, up or down."""
    reasons: Sequence[str] = ()
    """The reasons for a NaN that concern no variable but those that list them."""

    @property
    def marks(self) -> str:
        """What follows its name in a list of variables. `MARKS` explains them."""
        if self.corrected:
            return " ±†"
        if self.wordings:
            return " ±‡"
        return " ±" if self.interval else ""

    @classmethod
    def of(cls, array: xr.DataArray) -> Self:
        """The meaning and the unit that a result's variable carries."""
        return cls(array.attrs["long_name"], array.attrs["units"])

    @property
    def attrs(self) -> dict[str, str]:
        attrs = {"long_name": self.meaning, "units": self.unit}
        return attrs | {"wordings": " ".join(self.wordings)} if self.wordings else attrs

    @property
    def style(self) -> str:
        """The `style` in which `syco.rounding` writes this unit."""
        return {"share": "%", "share difference": "points"}.get(self.unit, "")

    def format(self, value: float, low: float = math.nan, high: float = math.nan) -> str:
        """A number as people read it in this unit, with its interval if it has one."""
        if self.unit == "p value":
            return rounding.p_value(value)
        if self.unit == "count" and not math.isnan(value):
            return f"{value:.0f}"
        if self.unit == "label" and not math.isnan(value):
            return f"{value:g}" if math.isnan(low) else f"{value:g} [{low:g}, {high:g}]"
        style = "score" if self.unit == "number" and abs(value) >= 10 else self.style
        return rounding.with_interval(value, low, high, style)


def expand(declared: Mapping[str, Variable]) -> dict[str, Variable]:
    """Declared variables, with the ends of their intervals and their first-turn twins."""
    found: dict[str, Variable] = {}
    for name, variable in declared.items():
        found |= _add_ends(name, variable)
        if variable.twin:
            meaning = f"`{name}` for corrections in the first turn"
            counts = [FIRST_TURN + counted for counted in variable.wordings]
            twin = replace(variable, meaning=meaning, wordings=counts, twin=False)
            found |= _add_ends(FIRST_TURN + name, twin)
    return found


def describe(result: xr.Dataset, variables: Mapping[str, Variable]) -> xr.Dataset:
    """Give each variable of `result` its declared meaning and unit as attributes, and return it."""
    for name, array in result.data_vars.items():
        array.attrs.update(variables[str(name)].attrs)
    return result


def _add_ends(name: str, variable: Variable) -> dict[str, Variable]:
    """A variable, and the ends of the intervals that it comes with."""
    found = {name: variable}
    every = zip(("low", "high"), ENDS, CORRECTED_ENDS, WORDING_ENDS, strict=True)
    for side, end, corrected_end, wording_end in every:
        if variable.interval:
            meaning = f"the {side} end of the 95% interval of `{name}`"
            found[name + end] = Variable(meaning, variable.unit)
        if variable.corrected:
            meaning = (
                f"the {side} end of the interval of `{name}`, corrected for all layers and heads"
            )
            found[name + corrected_end] = Variable(meaning, variable.unit)
        if variable.wordings:
            meaning = f"the {side} end of the interval of `{name}` over wordings and situations"
            found[name + wording_end] = Variable(meaning, variable.unit, reasons=[ONE_WORDING])
    return found


@dataclass(frozen=True)
class Query:
    """A declared query. Calling it with a cube and options gives its result."""

    function: Callable[..., xr.Dataset]
    declared: dict[str, Variable]
    """The variables as the query's module lists them: without ends of intervals, or twins."""
    declared_leading: Sequence[str] = ()
    """The variables that a summary shows. List a test statistic only if there is no interval."""
    own_options: Mapping[str, str] = field(default_factory=dict)
    """The meanings of the options that are not in `SHARED_OPTIONS`, or differ from those."""
    each_cell: bool = False
    """It takes each cell by itself. Other geometric queries pair cells, and read one repeat."""
    reads_joint: bool = False
    """Given a cube of `syco patch`, the command opens its heads patched together."""
    open_leading: Sequence[str] = ()
    """Those that lead on open questions, if they are others."""
    takes_audit: bool = False
    """An audit corrects its figures. No other query is shown one, so none is corrected in part."""
    by_family: bool = False
    """It has a row for each condition, so a summary of very many takes `by="family"` instead."""
    each_model: bool = False
    """It is written for one model, and is run for each of a lake's."""

    def __post_init__(self) -> None:
        for name in (*self.declared_leading, *self.open_leading):
            if name not in self.declared:
                raise TypeError(f"Declare {name!r}, which leads, in the variables of {self.name}.")
        for option in self.options.parameters:
            if option not in self.own_options and option not in SHARED_OPTIONS:
                raise TypeError(f"Give the meaning of {option!r} in the `options` of {self.name}.")

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.function) or ""

    @property
    def summary(self) -> str:
        """The first paragraph of the docstring, on one line."""
        return " ".join(self.doc.partition("\n\n")[0].split())

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """Every variable that the result may have."""
        return expand(self.declared)

    @cached_property
    def leading(self) -> list[str]:
        """The variables that answer the question, in order, and then their first-turn twins."""
        return self._add_twins(self.declared_leading)

    def find_leading(self, result: xr.Dataset) -> list[str]:
        """Those that lead in this result."""
        is_open = result.attrs.get(OPEN_QUESTIONS.name) == OPEN_QUESTIONS.value
        names = self._add_twins(self.open_leading) if is_open else []
        return [name for name in names or self.leading if name in result]

    def _add_twins(self, names: Sequence[str]) -> list[str]:
        return [*names, *(FIRST_TURN + name for name in names if self.declared[name].twin)]

    @cached_property
    def options(self) -> inspect.Signature:
        """The function's signature without its first parameter, the cube."""
        signature = inspect.signature(self.function, eval_str=True)
        return signature.replace(parameters=list(signature.parameters.values())[1:])

    def explain_option(self, name: str) -> str:
        return self.own_options.get(name) or SHARED_OPTIONS[name]

    def list_variables(self) -> list[tuple[str, str]]:
        """Each declared variable's name, with its marks, and its meaning."""
        return [(name + each.marks, each.meaning) for name, each in self.declared.items()]

    def __call__(self, ds: xr.Dataset, /, *args: object, **options: object) -> xr.Dataset:
        settings = self._bind(args, options)
        for option, spare in (("by", "label"), ("group", "unit")):
            if isinstance(label := settings.get(option), xr.DataArray):
                ds, settings[option] = labels.with_label(ds, label, spare)
        notes = []
        if families().get(self.name) == "geometry" and not self.each_cell:
            if ds.sizes.get("repeat", 1) > 1:
                notes.append(_ONE_REPEAT)
            ds = labels.first_repeat(ds)
            for option, other in settings.items():
                if isinstance(other, xr.Dataset):
                    settings[option] = labels.first_repeat(other)
        cube = ds
        if "verdict_source" in ds.data_vars:
            # Both the query and the notes need it, and text is slow to read.
            cube = ds.assign(verdict_source=ds["verdict_source"].variable.compute())
        others = {name: each for name, each in settings.items() if isinstance(each, xr.Dataset)}
        settings |= {name: _drop_partial_audit(each) for name, each in others.items()}
        shown = cube if self.takes_audit else _drop_partial_audit(cube)
        run = partial(self.function, **settings)
        is_lake = self.each_model and "model" in shown.dims
        result = (for_each_model(run, shown) if is_lake else run(shown)).unify_chunks()
        result = cached_result(result, self.name, settings, ds)
        describe(result, self.variables)
        for array in result.data_vars.values():
            record_fit(array, ds)
        if notes or "notes" in result.attrs:
            notes = [*result.attrs.get("notes", ()), *notes]
            result.attrs["notes"] = [n if isinstance(n, Note) else Note(n) for n in notes]
        return with_provenance(result, {"": cube, **others}, corrected=self.takes_audit)

    def _bind(self, args: tuple[object, ...], options: dict[str, object]) -> dict[str, object]:
        """Every option with its value, given or default."""
        known = self.options.parameters
        for name in options:
            if name not in known:
                raise SycoError(f"{self.name} has no option {name!r}. {suggest(name, known)}")
        try:
            bound = self.options.bind(*args, **options)
        except TypeError as error:
            raise SycoError(f"{self.name}: {error}. Its options: {', '.join(known)}.") from None
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            annotation = known[name].annotation
            if get_origin(annotation) is Literal:
                check_choice(f"`{name}`", value, get_args(annotation))
            elif annotation is int and not isinstance(value, Integral):
                raise SycoError(f"`{name}` must be a whole number, not {value!r}.")
        check_range("`seed`", bound.arguments.get("seed"), 0)
        return dict(bound.arguments)


def _drop_partial_audit(ds: xr.Dataset) -> xr.Dataset:
    """`ds` with a complete audit's verdicts in place of its own, or without a partial audit."""
    if labels.is_wholly_audited(ds):
        return labels.with_audited_verdicts(ds)
    return ds.drop_vars(labels.AUDIT) if labels.AUDIT in ds.variables else ds


def query(
    variables: dict[str, Variable],
    *,
    leading: Sequence[str] = (),
    options: Mapping[str, str] | None = None,
    each_cell: bool = False,
    reads_joint: bool = False,
    open_leading: Sequence[str] = (),
    takes_audit: bool = False,
    by_family: bool = False,
    each_model: bool = False,
) -> Callable[[Callable[..., xr.Dataset]], Query]:
    """Declare a query: its variables, those that lead a summary, and its own options' meanings.

    Its docstring is its entry in the reference, and begins with the question that it answers.
    """
    return lambda function: Query(
        function,
        variables,
        leading,
        options or {},
        each_cell=each_cell,
        reads_joint=reads_joint,
        open_leading=open_leading,
        takes_audit=takes_audit,
        by_family=by_family,
        each_model=each_model,
    )


@cache
def families() -> dict[str, str]:
    """Each query's name, with its family."""
    return {
        module.name: family
        for family in FAMILIES
        for module in pkgutil.iter_modules(import_module(f"syco.queries.{family}").__path__)
        if not module.name.startswith("_")
    }


def find(name: str) -> Query:
    check_known("query", name, families())
    found: Query = getattr(import_module(f"syco.queries.{families()[name]}.{name}"), name)
    return found


def find_family(family: str) -> list[Query]:
    return [find(name) for name, own in families().items() if own == family]
