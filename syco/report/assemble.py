"""From declared topics to sections: ask every query, compute them together, then lay them out."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np
import xarray as xr

from syco.compute.progress import tracked
from syco.errors import UnsupportedError
from syco.queries.results import CORRECTED_ENDS, Note
from syco.report.content import Element, Figure, Finding, Link, Missing, ReportTable, Section
from syco.report.panels import Call, Panel, Topic, opening
from syco.report.phrases import FAILS, counted, sentence
from syco.report.subjects import Subject, lined_up
from syco.store.schema import CELL

_MOST_NAMED = 6
_Asked = dict[tuple[str, str | None], xr.Dataset | UnsupportedError]
"""The results so far, by their code and their subject's name."""


@dataclass
class _Item:
    """One panel for one subject."""

    panel: Panel
    subject: Subject
    result: xr.Dataset | UnsupportedError
    selection: str = ""


def assemble(topics: Sequence[Topic], subjects: Sequence[Subject]) -> list[Section]:
    topics = [topic for topic in topics if any(map(topic.applies, subjects))]
    lake = lined_up(subjects)
    asked: _Asked = {}
    items = {
        topic.name: [item for panel in topic.panels for item in _ask(panel, subjects, lake, asked)]
        for topic in tracked(topics, "Asking")
    }
    # Cubes share no chunks, so one graph for each reads as little and holds less in memory.
    for subject in tracked(subjects, "Cubes"):
        own = [item for each in items.values() for item in each if item.subject is subject]
        for item, result in zip(own, dask.compute(*(item.result for item in own)), strict=True):
            item.result = result
    return [_section(topic, items[topic.name]) for topic in tracked(topics, "Drawing")]


def _ask(
    panel: Panel,
    subjects: Sequence[Subject],
    lake: Subject | UnsupportedError,
    asked: _Asked,
) -> Iterator[_Item]:
    """A panel's item for each subject, or for the lake. Panels with one call share its result."""
    if panel.scope != "model" and isinstance(lake, Subject):
        subjects = [lake]
    elif panel.scope == "lake" and isinstance(lake, UnsupportedError):
        yield _Item(panel, Subject(None, xr.Dataset()), lake)
        return
    for subject in subjects:
        if not panel.needs(subject.ds):
            continue
        key = panel.call.code(subject) + panel.call.patched, subject.name
        if key not in asked:
            try:
                asked[key] = panel.call.compute(subject)
            except UnsupportedError as error:
                asked[key] = error
        result = asked[key]
        if isinstance(result, xr.Dataset):
            yield _Item(panel, subject, *_needed_part(panel, result))
        else:
            yield _Item(panel, subject, result)


def _needed_part(panel: Panel, result: xr.Dataset) -> tuple[xr.Dataset, str]:
    """As much of a result as a panel needs, and the code that selects its labels."""
    if panel.call.reads_activations:
        stems = (*panel.shows, *panel.uses, "reason", "layer_reason")
        names = [stem + end for stem in stems for end in ("", "_low", "_high")]
        names += [stem + end for stem in panel.corrected for end in CORRECTED_ENDS]
        result = result[[name for name in names if name in result]]
    selection = ""
    for dim, labels in (panel.narrow(result) if panel.narrow else {}).items():
        if len(labels) < result.sizes[dim]:
            selection += f".sel({dim}={json.dumps(labels, ensure_ascii=False)})"
        result = result.sel({dim: labels})
    return result, selection


def _section(topic: Topic, items: Sequence[_Item]) -> Section:
    blocks: list[Element] = []
    findings: list[Finding] = []
    said: set[tuple[str | None, str]] = set()
    for item in items:
        panel, model, result = item.panel, item.subject.name, item.result
        if isinstance(result, UnsupportedError):
            if not panel.optional:
                _add_missing(blocks, Missing(title=panel.title, model=model, need=str(result)))
            continue
        if not panel.applies(result):
            continue
        shown = [result[name] for name in panel.shows if name in result]
        if panel.shows and not any(variable.notnull().any() for variable in shown):
            need = _reasons(result) or "The cube has nothing that this applies to."
            _add_missing(blocks, Missing(title=panel.title, model=model, need=need))
            continue
        gaps = any(variable.isnull().any() for variable in shown)
        notes = _notes(result, gaps, bool(panel.call.patched))
        if panel.hide_notes_about:
            notes = [note for note in notes if note.about != panel.hide_notes_about]
        if item.selection:
            notes.append(Note("It shows only part of the query's result: “Python” says which."))
        blocks.append(_block(item, result, [note for note in notes if (model, note) not in said]))
        said |= {(model, note) for note in notes}
        findings += _findings(panel, model, result)
    return Section(topic.name, topic.title, topic.lead, blocks, findings, topic.terms)


def _add_missing(blocks: list[Element], missing: Missing) -> None:
    """Panels of one section that lack the same thing share a line."""
    for place, block in enumerate(blocks):
        if replace(block, title=missing.title) == missing:
            blocks[place] = replace(block, title=f"{block.title}; {missing.title}")
            return
    blocks.append(missing)


def _reasons(result: xr.Dataset) -> str:
    """The first few reasons for a result's undefined values, as a sentence."""
    both = (np.ravel(result.get(name, "")) for name in ("reason", "layer_reason"))
    texts = np.unique(np.concatenate([np.asarray(each, str) for each in both]))
    parts = dict.fromkeys(part.rstrip(".") for text in texts for part in text.split("; ") if part)
    text = "; ".join(list(parts)[:4])
    return sentence(text) if text else ""


def _notes(result: xr.Dataset, gaps: bool, patched: bool) -> list[Note]:
    # The page marks a model that fails, but the situations that were patched may fail apart.
    notes = [note for note in result.attrs.get("notes", ()) if patched or note.about != "valid"]
    if gaps and (reasons := _reasons(result)):
        notes.append(Note(f"Some values are undefined. {reasons}"))
    return notes


def _per_model(result: xr.Dataset, model: str | None) -> Iterator[tuple[str | None, xr.Dataset]]:
    if "model" not in result.dims:
        yield model, result
        return
    for place, name in enumerate(result["model"].values):
        yield str(name), result.isel(model=place)


def _coverage(item: _Item) -> str:
    """A sentence on the part of its source that a patched or traced cube covers."""
    if not item.panel.call.patched:
        return ""
    assert isinstance(item.panel.call, Call)
    ran = item.panel.call.source(item.subject)["margin"].notnull().compute()
    ran = ran.expand_dims([dim for dim in CELL if dim not in ran.dims])
    parts = []
    for dim, noun in zip(CELL, ("situation", "persona", "wording"), strict=True):
        names = ran[dim][ran.any(set(ran.dims) - {dim})].values.tolist()
        named = dim != "situation" and len(names) <= _MOST_NAMED
        listed = f" ({', '.join(f'“{name}”' for name in names)})" if named else ""
        parts.append(counted(len(names), noun) + listed)
    return " It covers {}, {} and {}, so its rates can differ from the study's.".format(*parts)


def _block(item: _Item, result: xr.Dataset, notes: list[Note]) -> Element:
    panel, model = item.panel, item.subject.name
    common: dict[str, Any] = {
        "name": panel.name,
        "title": panel.title,
        "model": model,
        "reading": panel.reading + _coverage(item),
        "code": panel.call.code(item.subject) + item.selection,
        "data": result,
        "notes": notes,
        "runs": panel.runs(item.subject) if panel.runs else {},
    }
    if panel.build:
        return panel.build(item.subject, **common)
    if panel.draw:
        named = (
            result.assign_coords(model=model) if model and "model" not in result.dims else result
        )
        chart = panel.draw(named)
        if opens := panel.opens:
            chart = opening(chart, lambda row: {"model": model or row.get("model"), **opens(row)})
        return Figure(chart=chart, **common)
    assert panel.tabulate
    if "model" in result.dims:
        rows = [
            _among_models(row, str(name), bool(own.get("valid", True)))
            for name, own in _per_model(result, model)
            for row in panel.tabulate(own)
        ]
    else:
        rows = [dict(row) for row in panel.tabulate(result)]
    header = list(dict.fromkeys(column for row in rows for column in row))
    entries = [[row.get(column, "") for column in header] for row in rows]
    return ReportTable(header=header, rows=entries, **common)


def _among_models(row: Mapping[str, str], model: str, valid: bool) -> dict[str, str]:
    """A row of a table of several models: it names its model, and its links open that one."""
    return {"Model": model if valid else f"{model} ({FAILS})"} | {
        column: Link(entry, **entry.opens, model=model) if isinstance(entry, Link) else entry
        for column, entry in row.items()
    }


def _findings(panel: Panel, model: str | None, result: xr.Dataset) -> Iterator[Finding]:
    if panel.findings is None:
        return
    parts = [(None, result)] if panel.scope == "lake" else _per_model(result, model)
    for name, own in parts:
        if sentences := list(panel.findings(own)):
            # The first screen does not show the note that patched situations fail validity.
            answers = "detail" if panel.call.patched and not own["valid"] else panel.answers
            yield Finding(sentences[0], " ".join(sentences[1:]), name, answers, panel.name)
