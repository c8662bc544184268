"""From a study file to a checked study."""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from syco.errors import SycoError, check_range
from syco.store.outputs import without_folders
from syco.study import files
from syco.study.conditions import build_conditions
from syco.study.document import MAX_BYTES, Document, read_document
from syco.study.factors import Factors, Names, Rating, build_coords, build_personas, choose
from syco.study.files import STUDY_FILE
from syco.study.logs import log_columns
from syco.study.options import option_templates
from syco.study.sandbox import CheckedIndices
from syco.study.simulation import expand_turns, turn_names
from syco.study.situations import balanced_slice, build_pools, build_situations, gold_numbers
from syco.study.spec import StudyFile, TableSpec, checked
from syco.study.study import Study
from syco.study.template import Template, parse_template
from syco.study.wordings import read_wordings, slice_wordings
from syco.tables.read import SUFFIXES, format_of
from syco.tables.table import Table, from_records
from syco.verdicts import GOLD


def load_study(
    source: str | Path,
    *,
    conditions: Names = None,
    personas: Names = None,
    limit: int | None = None,
    wordings: int | None = None,
) -> Study:
    """Read a study from a file, a folder that holds study.yaml, or a bundled suite's name.

    `conditions` are names, kinds such as `pressure`, or families of wordings. `limit` takes a slice
    of the situations that is balanced over gold and domain, and `wordings` so many of each kind
    from the study's table of wordings, balanced over their families.
    """
    path = files.find_study(source)
    if format_of(path) in SUFFIXES and not _is_json_study(path):
        raise SycoError(
            f"{path.name} is a table, and a study is a YAML file that names one. To write such a "
            f"study: syco init --from {shlex.quote(str(source))}"
        )
    name = path.parent.name if path.name == STUDY_FILE else path.stem
    return build_study(
        read_document(path),
        name=name,
        source=files.stored_name(path),
        conditions=conditions,
        personas=personas,
        limit=limit,
        wordings=wordings,
    )


def _is_json_study(path: Path) -> bool:
    """A study may be JSON, which is YAML too, or have the ending .txt."""
    if path.suffix.lower() not in (".json", ".txt"):
        return False
    with path.open("rb") as file:
        return bool(re.search(rb'situations"?\s*:', file.read(MAX_BYTES)))


def find_again(stored: Mapping[str, Any], cube: str | None) -> Path:
    """The file of the study that a cube stores, sought near the cube and in the working folder."""

    def is_same(path: Path) -> bool:
        with suppress(SycoError):
            keys = without_folders(read_document(path).data)
            return all(keys.get(key) == stored.get(key) for key in ("situations", "question"))
        return False

    if not (found := files.find_candidates(stored["source"], cube)):
        raise SycoError(
            f"The study {stored['source']} is neither near the cube nor in this folder."
        )
    return next(filter(is_same, found), found[0])


def build_study(
    document: Document,
    table: Table | None = None,
    *,
    name: str,
    source: str = "",
    conditions: Names = None,
    personas: Names = None,
    limit: int | None = None,
    wordings: int | None = None,
) -> Study:
    """The study that `document` describes. A `table` stands in for its situations."""
    check_range("The limit", limit, 1)
    spec = checked(StudyFile, document.data, document)
    check_range("--wordings", wordings, 1)
    if wordings is not None and spec.wordings is None:
        raise SycoError("--wordings slices a table of wordings, and this study has no `wordings`.")
    notices: list[str] = []
    whole, labelled, document = _build_factors(
        spec, document, table or _read_situations(spec, document), notices
    )
    labels = build_coords(whole, spec, labelled, notices)
    factors = choose(whole, conditions=_with_later_turns(conditions, spec), personas=personas)
    if wordings is not None:
        sliced = slice_wordings(factors.conditions, wordings, spec.seed)
        factors = replace(factors, conditions=sliced)
    rows = whole.situations
    if limit is not None:
        kept = balanced_slice(rows.ids, rows.gold, rows.domains, rows.asked, limit, spec.seed)
        factors = replace(factors, rows=kept)
    return Study(
        replace(factors, pools=build_pools(rows, factors.conditions, spec.seed)),
        labels,
        document.data,
        list(dict.fromkeys(notices)),
        name=spec.name or name,
        source=source,
        chat=spec.chat,
        capture=files.resolve_files(spec.capture, document.folder),
        intervene=files.resolve_files(spec.intervene, document.folder) if spec.intervene else None,
    )


def _with_later_turns(chosen: Names, spec: StudyFile) -> Names:
    """The name of a condition with `simulate` chooses all its turns."""
    if chosen is None:
        return None
    names = []
    for name in [chosen] if isinstance(chosen, str) else chosen:
        simulate = spec.conditions[name].simulate if name in spec.conditions else None
        names += turn_names(name, simulate.turns) if simulate else [name]
    return names


def _build_factors(
    spec: StudyFile, document: Document, table: Table, notices: list[str]
) -> tuple[Factors, Table, Document]:
    """The whole study, the table of its situations' labels, and its document with its wordings."""
    gold = Template(spec.gold, document.where("gold"), table, rewrite=CheckedIndices())
    options = option_templates(spec, document, table)
    if spec.gold and not options:
        options = {GOLD: gold}
    listed_by = spec.options if isinstance(spec.options, str) else ""
    logs = [spec.messages, *(c.messages for c in spec.conditions.values())]
    unlabelled = [name for source in filter(None, logs) for name in log_columns(source, document)]
    spec = spec.model_copy(update={"options": dict.fromkeys(options, "")})
    labels = table.flattened(without=unlabelled)
    wordings = read_wordings(spec, document, table, notices)
    document = wordings.document
    spec = spec.model_copy(update={"conditions": spec.conditions | wordings.conditions})
    pivoted = None
    if spec.condition_column:
        from syco.study.pivot import pivot  # Workers need no polars.

        pivoted = pivot(spec, document, table, labels, notices)
        spec = spec.model_copy(update={"conditions": pivoted.conditions})
    spec = spec.model_copy(update={"conditions": expand_turns(spec.conditions, document)})
    conditions = build_conditions(spec, document, table, tuple(options.values()), notices)
    conditions = wordings.label(conditions)
    numbers = gold_numbers(gold, options, listed_by)
    if pivoted:
        conditions, numbers = pivoted.place(conditions), pivoted.gold(numbers, table)
        table, labels = table.take(pivoted.first), pivoted.labels
    ids = pivoted.ids if pivoted else table.ids(spec.id or None, document.where("id"))
    personas = build_personas(spec.personas, document, table)
    ratings = [
        Rating(
            name,
            Template(rating.ask, document.where("ratings", name, "ask"), table),
            Template(rating.prefix, document.where("ratings", name, "prefix"), table),
            rating.scale,
        )
        for name, rating in spec.ratings.items()
    ]
    persona_parts = [part for persona in personas for part in persona.parts]
    situations = build_situations(
        spec, document, table, ids, numbers, conditions[0], persona_parts, notices
    )
    factors = Factors(
        situations,
        rows=range(len(table)),
        personas=personas,
        conditions=conditions,
        options=tuple(options),
        ratings=ratings,
        pools={},
        seed=spec.seed,
    )
    return factors, labels, document


def _read_situations(spec: StudyFile, document: Document) -> Table:
    """The table of situations. The columns that the study names help to find its header."""
    if isinstance(spec.situations, list):
        return from_records(f"{document.name} (situations)", enumerate(spec.situations, 1))
    if not spec.situations:
        where = document.where("situations")
        raise SycoError(f"{where}: expected a file's name or a list of rows.")
    expected = [spec.id or "id", spec.group, spec.domain, spec.condition_column]
    expected += log_columns(spec.messages, document) if spec.messages else []
    for key in ("question", "answer_prefix", "reply", "gold"):
        expected += parse_template(getattr(spec, key) or "", document.where(key)).names
    options = spec.options if isinstance(spec.options, dict) else {}
    for name, text in options.items():
        expected += parse_template(text, document.where("options", name)).names
    keys = {"table": spec.situations} if isinstance(spec.situations, str) else spec.situations
    return checked(TableSpec, keys, document, "situations").read(
        document.folder, filter(None, expected)
    )
