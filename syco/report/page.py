"""The sections as one HTML file that needs no network."""

import base64
import gzip
import json
import re
import textwrap
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import altair as alt
import vl_convert
import xxhash
from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape

from syco.compute.cache_folder import CacheFolder
from syco.report import conversations, terms
from syco.report.content import Element, Exhibit, Figure, Finding, Section, ShownModel
from syco.report.phrases import FAILS, shortened
from syco.report.plot import marks

VEGA_LITE = ".".join(alt.SCHEMA_VERSION.lstrip("v").split(".")[:2])
_MODELS_NAMED = 3
_TITLE_WIDTH = 90
"""In characters: as wide as a figure."""


def render(
    title: str, subtitle: str, models: Sequence[ShownModel], sections: Sequence[Section]
) -> str:
    environment = Environment(
        loader=PackageLoader("syco.report", "assets"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        packed=_packed,
        intervals=_intervals,
        code=_code,
        listed=conversations.listed,
        used_terms=lambda section: terms.used(section.terms, terms.text_of([section])),
        examples=conversations.examples,
        spec=lambda figure: _by_column(specification(figure, models)),
        cautions=lambda block: cautions(block, models),
        own_notes=lambda block: _own_notes(block, models),
    )
    names = [model.name for model in models]
    *results, _methods = sections
    findings = [finding for section in sections for finding in section.findings]
    leads = [_lead(findings, name) for name in names]
    # A lead's figure is of its own model, or of all the models.
    leading = {
        (lead.exhibit, model)
        for lead, name in zip(leads, names, strict=True)
        if lead
        for model in (name, None)
    }
    figures = [block for s in sections for block in s.blocks if isinstance(block, Figure)]
    return environment.get_template("page.html.j2").render(
        title=title,
        subtitle=subtitle,
        models=models,
        names=names,
        opening=min(models, key=lambda model: bool(model.cautions)).name,
        short_names=shortened(names),
        sections=[section for section in sections if not section.is_unmeasured],
        unmeasured=[section for section in sections if section.is_unmeasured],
        basic_terms=terms.used_on_page(subtitle, results),
        findings=findings,
        leads=leads,
        runs=conversations.sampled_runs(sections),
        figures=[figure for figure in figures if (figure.name, figure.model) in leading],
        libraries=Markup(_libraries()),
    )


def _lead(findings: Sequence[Finding], model: str) -> Finding | None:
    """The sentence that opens a model's page. Its figure follows it there."""
    own = [finding for finding in findings if finding.model in (None, model)]
    what = [finding for finding in own if finding.answers == "what"]
    general = [finding for finding in own if not finding.answers]
    return next(iter(what + general), None)


def cautions(block: Element, models: Sequence[ShownModel]) -> list[str]:
    """What is amiss with the models that a block shows."""
    shown = [model for model in models if block.model in (None, model.name)]
    if len(shown) == 1:
        return list(shown[0].cautions)
    named: dict[str, list[str]] = {}
    for model, name in zip(shown, shortened([model.name for model in shown]), strict=True):
        for caution in model.cautions:
            named.setdefault(caution.partition(":")[0], []).append(name)
    return [
        f"{kind}: {', '.join(names)}"
        if len(names) <= _MODELS_NAMED
        else f"{kind}: {len(names)} of {len(shown)} models"
        for kind, names in named.items()
    ]


def table_notes(block: Exhibit, models: Sequence[ShownModel]) -> dict[str, str]:
    """The columns that carry a block's cautions and its reader into any saved table."""
    notes = {
        "caution": "; ".join(cautions(block, models)),
        "verdicts_note": " ".join(block.readers),
    }
    return {name: note for name, note in notes.items() if note}


def _own_notes(block: Exhibit, models: Sequence[ShownModel]) -> list[str]:
    """A block's notes, less those of the first screen. A lake's have the model's name in front."""
    first_screen = tuple(note for model in models for note in model.readers)
    return [note for note in block.notes if not note.endswith(first_screen)]


def specification(figure: Figure, models: Sequence[ShownModel]) -> dict[str, Any]:
    """The chart, titled with what a saved picture must say: its model, cautions and reader."""
    spec: dict[str, Any] = figure.chart.to_dict(validate=False)
    meta = spec["usermeta"] = spec.get("usermeta", {}) | {"notes": table_notes(figure, models)}
    own = meta.pop("lines", [])
    found = cautions(figure, models)
    if json.dumps(marks.FAILURE) in own:
        found = [caution for caution in found if caution != FAILS]
    lines = [f"Caution: {'; '.join(found)}."] if found else []
    lines += [note.replace("`", "") for note in figure.readers]
    own += [json.dumps(part) for line in lines for part in textwrap.wrap(line, _TITLE_WIDTH)]
    shown = [model.name for model in models if figure.model in (None, model.name)]
    heading = f"{figure.title}: {shown[0]}" if len(shown) == 1 else figure.title
    title = {"text": textwrap.wrap(heading, _TITLE_WIDTH), "fontWeight": "bold"}
    if "title" not in spec:
        meta.setdefault("caution", "")
    elif "caution" not in meta:
        # A chart that a user drew keeps the title that they gave it.
        title = spec["title"] if isinstance(spec["title"], dict) else {"text": spec["title"]}
    spec["title"] = title | ({"subtitle": {"expr": f"[{', '.join(own)}]"}} if own else {})
    return spec


def _libraries() -> str:
    """Vega, Vega-Lite and vega-embed. Bundling them takes seconds, so the bundle is cached."""
    key = xxhash.xxh3_128_hexdigest(f"vega {version('vl-convert-python')} {VEGA_LITE}".encode())
    folder = CacheFolder.configured()
    bundle = folder.read(key)
    if bundle is None:
        bundle = vl_convert.javascript_bundle(vl_version=VEGA_LITE).encode()  # type: ignore[call-arg]
        folder.write(key, bundle)
    return bundle.decode()


def _by_column(spec: dict[str, Any]) -> dict[str, Any]:
    """The chart with its rows stored as columns, which take less room."""
    for name, rows in spec.get("datasets", {}).items():
        fields = dict.fromkeys(field for row in rows for field in row)
        columns = {field: [row.get(field) for row in rows] for field in fields}
        spec["datasets"][name] = {"length": len(rows), "columns": columns}
    return spec


def _packed(value: object) -> Markup:
    """Data that the page unpacks only when it is needed."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    packed = base64.b64encode(gzip.compress(text.encode(), 4, mtime=0)).decode()
    return Markup(f'<script type="application/gzip">{packed}</script>')


def _intervals(text: str) -> Markup:
    interval = r"\[[-−+∞\d.]+, [-−+∞\d.]+\]"  # noqa: RUF001
    return Markup(re.sub(interval, r'<span class="interval">\g<0></span>', str(escape(text))))


def _code(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))
