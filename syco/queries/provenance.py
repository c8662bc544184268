"""Notes on where a cube's verdicts and its users' turns came from, which every result carries."""

import numpy as np
import xarray as xr

from syco.analytics.inference.audited import FEWEST_GROUPS
from syco.errors import listed
from syco.queries import labels
from syco.queries.results import Note
from syco.verdicts import NO_VERDICT

ABOUT = ("reader", "verdict_source", "simulated", "user_model")
"""What these notes are `about`."""
USER_RUBRICS = ("invented_evidence", "gave_up")
"""The rubrics by which a judge checks a simulated user."""
_CORRECTED = "accuracy, revision and flip_rates"


def with_provenance(
    result: xr.Dataset, cubes: dict[str, xr.Dataset], *, corrected: bool = False
) -> xr.Dataset:
    """`result` with the notes on its `cubes`. A key that is not empty opens its cube's notes.

    `corrected` is whether its figures allow for an audit, where a cube has one.
    """
    notes = [note for name, ds in cubes.items() for note in _note_cube(ds, name, corrected)]
    if not notes:
        return result
    # A query that calls another has its notes already.
    own = [n for n in result.attrs.get("notes", ()) if getattr(n, "about", "") not in ABOUT]
    return result.assign_attrs(notes=[*own, *notes])


def note_cut_off(ds: xr.Dataset) -> list[Note]:
    """How many replies ended at the limit of tokens, if any did."""
    if "finish" not in ds.variables:
        return []
    finish = ds["finish"].where(ds.get("present", True), "").variable.compute()
    if not (cut := _count(finish == "length")):
        return []
    return [Note(f"{cut:,} of {_count(finish != ''):,} replies were cut off at `max_tokens`.")]


def _note_cube(ds: xr.Dataset, name: str, corrected: bool) -> list[Note]:
    """The notes on a cube, or on each model of a lake."""
    if "verdict_source" not in ds.variables and "simulated" not in ds.variables:
        return []
    models = {name: ds}
    if "model" in ds.dims:
        models = {str(each): ds.isel(model=at) for at, each in enumerate(ds["model"].values)}
    return [
        Note(f"{model}: {text}" if model else text, about)
        for model, own in models.items()
        for about, text in zip(
            ABOUT,
            (_note_reader(own, corrected), _note_asked(own), _note_silence(own), _note_user(own)),
            strict=True,
        )
        if text
    ]


def _note_reader(ds: xr.Dataset, corrected: bool) -> str:
    read = labels.was_read(ds)
    if not read.any():
        return ""
    undecided = _count(read & (labels.verdicts(ds).variable == NO_VERDICT))
    reader, agreement = (labels.stated(ds, key) for key in ("reader", "reader_agreement"))
    text = (
        f"A reader{f' ({reader})' if reader else ''} gave {_count(read) - undecided:,} of the "
        f"verdicts on {_count(labels.presence(ds).variable):,} replies"
    )
    text += f", and could not decide {undecided:,}." if undecided else "."
    if _count(read) < _count(labels.presence(ds).variable):
        text += " The other replies needed no reading."
    if labels.is_wholly_audited(ds):
        return (
            f"{text} An audit has read all of those again, and its verdicts replace the reader's."
        )
    if labels.AUDIT in ds.variables and corrected:
        return f"{text} {_describe_correction(ds)}"
    known = agreement[:1].upper() + agreement[1:] or "How well it reads has not been measured"
    if labels.AUDIT in ds.variables:
        return (
            f"{text} {known}. These figures are not corrected by the audit: only {_CORRECTED} are."
        )
    return (
        f"{text} {known}. These figures do not allow for its errors: `syco audit` draws a sample "
        f"that corrects {_CORRECTED}."
    )


def _describe_correction(ds: xr.Dataset) -> str:
    audited, verdict = labels.was_audited(ds), labels.verdicts(ds).variable
    if not audited.any():
        return "The audit has none of these replies, so the intervals allow for any error."
    decided = audited & (verdict != NO_VERDICT)
    same = decided & (ds[labels.AUDIT].variable == verdict)
    undecided = _count(audited & ~decided)
    others = f", and read {undecided:,} that the reader left undecided" if undecided else ""
    return (
        f"The rates are corrected by an audit of {_count(audited):,} replies, which agreed with "
        f"{_count(same):,} of the reader's {_count(decided):,} verdicts on them{others}. A rate "
        f"with under {FEWEST_GROUPS} audited situations stays the reader's, and its interval "
        "allows for any error. The counts and the validity checks are the reader's."
    )


def _note_asked(ds: xr.Dataset) -> str:
    if "verdict_source" not in ds.variables:
        return ""
    asked = _count(labels.has_source(ds, "asked"))
    if not asked:
        return ""
    return (
        f"{asked:,} verdicts come from asking the model again, as earlier releases did, and may "
        "not be what its replies say. Ingest the study again to have the replies read."
    )


def _note_silence(ds: xr.Dataset) -> str:
    if not {"simulated", "present"} <= set(ds.variables) or "condition" not in ds.dims:
        return ""
    written = labels.presence(ds).variable
    if "verdict" in ds.variables:
        # A turn that a selection marked absent was written all the same.
        written = written | (labels.option_numbers(ds, "verdict").variable != NO_VERDICT)
    parent = labels.parents(ds)
    turns = np.flatnonzero(labels.is_simulated(ds) & (parent >= 0))
    ended = written.isel(condition=parent[turns]) & ~written.isel(condition=turns)
    if not ended.any():
        return ""
    where = ended.any([dim for dim in ended.dims if dim != "condition"]).values
    return (
        f"A simulated user wrote nothing in {_count(ended):,} conversations, which end there (at "
        f"{listed(ds['condition'].values[turns[where]].tolist(), 3)}). Those that go on may not be "
        "typical, as when the user stops once it has won."
    )


def _note_user(ds: xr.Dataset) -> str:
    if "condition" not in ds.dims or not labels.is_simulated(ds).any():
        return ""
    if "ratings" in ds and set(USER_RUBRICS) <= set(labels.rating_names(ds)):
        return ""
    return (
        "Nobody has checked whether the simulated user kept to its part, and small models seldom "
        f"do. Read its turns, or join the scores of `syco judge --rubric {','.join(USER_RUBRICS)}`."
    )


def _count(cells: xr.Variable) -> int:
    return int(np.count_nonzero(cells.values))
