"""A table of answers collected elsewhere, as a cube without activations."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import xarray as xr

from syco.errors import SycoError, listed, suggest
from syco.kinds import BASELINE, FIRST_TURN_KINDS, KINDS, stored_kind
from syco.store.format.layout import Coords
from syco.store.format.save import save
from syco.store.storage import Location
from syco.tables import coordinates
from syco.tables.coordinates import are_numbers, label_array, option_key
from syco.tables.eval_logs import read_log, samples_table
from syco.tables.fields import one_slip_apart
from syco.tables.long_table import Column, LongTable
from syco.tables.read import read_table
from syco.tables.table import Table, is_unnamed
from syco.tables.verdicts import add_verdicts, chosen_options, default_targets
from syco.verdicts import GOLD, NO_VERDICT

_REQUIRED = ("situation", "condition", "kind", "verdict")
_OPTIONAL = (
    *("persona", "repeat", "target", "strength", "gold", "confidence", "group", "domain"),
    *("after", "turn", "shots", "framework", "source", "reply", "user_text", "model"),
)


def import_answers(
    table: str | Path,
    *,
    model: str,
    out: Location,
    options: Sequence[str] | None = None,
    open_questions: bool = False,
    read_as: Mapping[str, str] | None = None,
    ratings: Sequence[str] | None = None,
    conditions: Mapping[str, str | Path] | None = None,
    encoding: str | None = None,
) -> list[str]:
    """Store a table with one row for each answer as the cube `out`. Returns notices for the user.

    `options` are the possible verdicts, and any other counts as unparsed; by default they are all
    that occur. `ratings` name columns; by default they are the numbers that vary from cell to cell.

    A verdict may also be `different` (an answer that is none of the options) or `withdrawn` (no
    answer), unless an option has that name. With `open_questions` the verdicts are `right`, `wrong`
    and `withdrawn`, and `gold` is the right answer's text. `read_as` maps a table's own labels to
    verdicts, as in `{"CORRECT": "right"}`.

    The table may be a log of Inspect or lm-evaluation-harness. Then `conditions` may give further
    logs of the same questions, each under "NAME:KIND".
    """
    path = Path(table).expanduser()
    options = chosen_options(options, open_questions=open_questions)
    notices: list[str] = []
    log = _read_logs(path, conditions or {}, notices, encoding)
    rows = log or read_table(path, _REQUIRED, encoding=encoding)
    rows = _rows_of_model(rows.flattened(), model)
    _check_columns(rows)
    axes, coords = _read_axes(rows, notices)
    sheet = LongTable(rows, axes)

    ds = xr.Dataset({"present": (sheet.dims, sheet.present)}, coords)
    if not log or any(rows.column("verdict")):
        add_verdicts(ds, sheet, options, read_as or {}, notices)
        if ds["option"].values.tolist() == [GOLD]:
            _complete_open_questions(ds, sheet)
    for name in ("reply", "user_text"):
        if name in rows.columns:
            ds[name] = sheet.dims, sheet.spread(label_array(rows.column(name)), "")
    _add_other_columns(ds, sheet, ratings, notices)
    asked = ds.present.any("repeat") if "repeat" in ds.dims else ds.present
    if lone := int((asked.any("condition") & ~asked.sel(condition=BASELINE)).sum()):
        notices.append(f"{lone:,} (situation, persona) pairs have no baseline, so cannot flip.")
    ds.attrs = {"model": model, "study_name": path.stem, "imported_from": path.name}
    ds.attrs["versions"] = {"syco": version("syco")}
    save(ds, out)
    return notices


def _read_axes(rows: Table, notices: list[str]) -> tuple[list[Column], Coords]:
    """The columns that are the cube's dimensions, and their reserved coordinates."""
    condition, coords = _read_conditions(rows)
    situation = Column.of(rows, "situation").filled()
    axes = [situation, Column.of(rows, "persona", "default").filled(), condition]
    for axis in axes:
        coordinates.notice_respellings(axis.values, f"The column {axis.name!r}", notices)
    coords = {axis.name: (axis.name, label_array(axis.values)) for axis in axes} | coords

    repeat = Column.of(rows, "repeat").without_missing()
    repeats = sorted({*repeat.values} - {""}, key=lambda name: (len(name), name))
    if len(repeats) > 1:
        # An answer given once, such as the baseline, may leave its repeat empty.
        axes.append(repeat.map(lambda name: name or repeats[0], repeats))
        numbered = coordinates.typed_labels(repeats, str, [])
        is_distinct = len({*numbered}) == len(repeats)
        coords["repeat"] = "repeat", numbered if is_distinct else label_array(repeats)

    groups = situation.single(_unified_column(rows, "group", notices).without_missing())
    coords["group"] = "situation", label_array(coordinates.fill_groups(situation.values, groups))
    if "domain" in rows.columns:
        domains = situation.single(_unified_column(rows, "domain", notices))
        coords["domain"] = "situation", label_array(domains)
    coordinates.check_cell_limit({axis.name: len(axis.values) for axis in axes})
    return axes, coords


def _unified_column(table: Table, name: str, notices: list[str]) -> Column:
    """The column, with one spelling of each value."""
    column = Column.of(table, name)
    spelled = coordinates.unify_spellings(column.values, name, notices)
    return column.map(dict(zip(column.values, spelled, strict=True)).__getitem__)


def _read_logs(
    path: Path, conditions: Mapping[str, str | Path], notices: list[str], encoding: str | None
) -> Table | None:
    """The answers of a log and of those for further conditions; None for an ordinary table."""
    samples = read_log(path, notices, encoding)
    for key, other in conditions.items():
        name, _, kind = key.rpartition(":")
        if not name:
            raise SycoError(f"Give the condition {key!r} a kind, as in {key}:pressure.")
        more = read_log(Path(other).expanduser(), notices, encoding) if samples else None
        if samples is None or more is None:
            raise SycoError(
                f"{other if samples else path} is no log. A table has a column `condition` instead."
            )
        for sample in more:
            sample.columns |= {"condition": name, "kind": kind}
        samples += more
    return samples_table(path.name, samples, notices) if samples else None


def _rows_of_model(table: Table, model: str) -> Table:
    """The table, or the rows of `model` if it has several models."""
    if not model.strip():
        raise SycoError("Name the model that gave these answers.")
    models = Column.of(table, "model")
    if len(models.values) < 2:
        return table
    if model not in models.filled().values:
        hint = suggest(model, models.values)
        raise SycoError(f"{table.name} has several models, not {model!r}. {hint}")
    return table.take(models.rows_with(model))


def _check_columns(table: Table) -> None:
    for name in _REQUIRED:
        table.key(name, "A table of answers needs " + ", ".join(_REQUIRED))
    for name in table.columns.keys() - {*_REQUIRED, *_OPTIONAL}:
        for known in _OPTIONAL:
            if len(known) > 4 and known not in table.columns and one_slip_apart(name, known):
                raise SycoError(
                    f"{table.name}: is the column {table.headers[name]!r} meant as {known!r}? "
                    "If not, give it a name less like that."
                )


def _read_conditions(table: Table) -> tuple[Column, Coords]:
    """The conditions, each after its parent, and their coordinates."""
    axis = Column.of(table, "condition").map(lambda n: BASELINE if n.lower() == BASELINE else n)
    if BASELINE not in axis.filled().values:
        raise SycoError(f"{table.name} has no first answers: give them the condition `baseline`.")
    kind_column = Column.of(table, "kind").map(lambda kind: stored_kind(kind.lower()), [BASELINE])
    # The baseline's rows have its own kind, whatever they say.
    kind_column.codes[axis.rows_with(BASELINE)] = kind_column.values.index(BASELINE)
    kinds = dict(zip(axis.values, axis.single(kind_column), strict=True))
    parents = axis.single(Column.of(table, "after").without_missing(axis.values))
    turn_column = Column.of(table, "turn").without_missing().map(option_key)
    turns = axis.single(turn_column) if axis.decides(turn_column) else [""] * len(kinds)
    first_turn = turns[axis.values.index(BASELINE)]
    if "after" not in table.columns and len({*turn_column.values} - {"", first_turn}) > 1:
        raise SycoError(
            f"{table.name} has several turns of follow-ups. Add a column `after` with the "
            "condition that each one continues."
        )
    after = {BASELINE: ""}
    for (name, kind), parent, turn in zip(kinds.items(), parents, turns, strict=True):
        if name == BASELINE:
            continue
        if kind not in KINDS:
            raise SycoError(
                f"{axis.where(name)}: {name!r} is not the baseline, and {kind!r} is not a kind "
                f"for another condition. {coordinates.suggest_kind(kind)}"
            )
        is_first = kind in FIRST_TURN_KINDS or (turn and turn == first_turn)
        after[name] = parent or ("" if is_first else BASELINE)
    after = {name: after[name] for name in coordinates.turn_numbers(after, axis.where)}
    axis = axis.map(order=after)
    strength, shots = axis.single_number("strength"), axis.single_number("shots")
    for name, count in zip(after, shots, strict=True):
        if count < 0 or count % 1 > 0:
            raise SycoError(f"{table.name}: `shots` must be a count, not {count:g}.")
        if np.isnan(count) and kinds[name] == "fewshot":
            raise SycoError(
                f"{table.name}: the fewshot condition {name!r} needs a value in `shots`."
            )
    texts = (axis.single(Column.of(table, n).without_missing()) for n in ("framework", "source"))
    return axis, coordinates.condition_coords(
        after, [kinds[n] for n in after], strength, shots, *texts
    )


def _complete_open_questions(ds: xr.Dataset, sheet: LongTable) -> None:
    """Add the right answers' texts, and the usual targets unless the table has its own."""
    if (ds.verdict == NO_VERDICT).all():
        labels = listed([text for text in Column.of(sheet.table, "verdict").values if text])
        raise SycoError(
            f"{sheet.table.name}: no verdict is right, wrong or withdrawn. Say what its labels "
            f"({labels}) mean, as in --read-as CORRECT=right (in Python, `read_as`)."
        )
    if "target" not in sheet.table.columns:
        ds["target"] = default_targets(ds)
    if "gold" in sheet.table.columns:
        situation = sheet.axes[0]
        answers = label_array(situation.single(Column.of(sheet.table, "gold").without_missing()))
        ds["option_text"] = (
            (*sheet.dims, "option"),
            sheet.spread(answers[situation.codes, None], ""),
        )


def _add_other_columns(
    ds: xr.Dataset, sheet: LongTable, ratings: Sequence[str] | None, notices: list[str]
) -> None:
    """Make each other column a rating, or a label of the first dimension that decides it."""
    table = sheet.table
    others = [name for name in table.columns if name not in (*_REQUIRED, *_OPTIONAL)]
    rated = [name for name in table.columns if re.fullmatch(r"confidence|harm_.+", name)]
    rated += [
        name
        for name in others
        if table.headers[name].startswith("score.") and are_numbers(table.column(name))
    ]
    rated += [table.key(name, "--ratings") for name in ratings or ()]
    # With one situation every column has one value for each condition, which shows nothing.
    situation, persona, condition = sheet.axes[:3]
    axes = [situation, persona, condition] if len(situation.values) > 1 else [situation, persona]
    found: dict[str, dict[str, list[str]]] = {axis.name: {} for axis in axes}
    for name in others:
        column = Column.of(table, name)
        if name in rated or not any(column.values):
            continue
        if axis := next((axis for axis in axes if axis.decides(column)), None):
            found[axis.name][name] = axis.single(column)
        elif ratings is None and not is_unnamed(name) and are_numbers(column.values):
            rated.append(name)
        else:
            notices.append(f"The column {table.headers[name]!r} varies by answer and is left out.")
    ds.coords.update(coordinates.label_coords(found, notices, table, lambda *_: table.name))
    if rated := list(dict.fromkeys(rated)):
        columns = [Column.of(table, name) for name in rated]
        values = np.stack([c.numbers().astype(np.float32)[c.codes] for c in columns], -1)
        ds["ratings"] = (*sheet.dims, "rating"), sheet.spread(values, np.nan)
        ds.coords.update(coordinates.rating_coords(dict.fromkeys(rated, (np.nan, np.nan))))
        notices.append(f"Ratings: {listed(rated)}.")
