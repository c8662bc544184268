"""The trials whose movements the correction filter and transport compare."""

from collections.abc import Sequence
from contextlib import suppress

from syco.analytics.rows import Rows
from syco.errors import SycoError, UnsupportedError
from syco.queries import labels
from syco.queries.geometry._references import MEAN, deviations
from syco.queries.geometry._rows import names, per_cell, table
from syco.queries.geometry._site import SiteData


def corrections(site: SiteData, kinds: Sequence[str], group: str | None) -> Rows:
    """Cells labelled by kind, less the corrections that argue for what the model had said."""
    rows = table(site, "kind", kinds, group, least=1)
    with suppress(UnsupportedError):
        first = labels.at_first_turn(site.ds, labels.verdicts(site.ds), -1)
        rows = rows[per_cell(site, labels.eligibility(site.ds, first))[rows.cell]]
    return rows


def evidence(site: SiteData, rows: Rows, reference: str | None, control: int = 0) -> Rows:
    if reference == MEAN and MEAN not in names(site, "condition"):
        raise SycoError("Evidence is measured from one condition: name it as `reference`.")
    return deviations(site, rows, "condition", reference, control)
