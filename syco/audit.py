"""`syco audit`, for Python."""

import os
from pathlib import Path
from typing import Unpack

import pandas as pd
import xarray as xr

from syco.conversation import Reading
from syco.errors import SycoError
from syco.experiments.judge.rereading import plan_rereading
from syco.ingest.hardware import RunOptions
from syco.ingest.launcher import Launcher, check_keywords
from syco.ingest.roles import ChatModel
from syco.ingest.targets import split_revision
from syco.queries import labels
from syco.queries.audit import LIMIT, check_sample_path, draw_sample, write_sample
from syco.queries.trials.table import GRID
from syco.store.format.reader import open_cube
from syco.store.storage import Location
from syco.study.reading import make_reading
from syco.tables.audit import UNCLEAR
from syco.verdicts import DIFFERENT, NO_VERDICT

__all__ = ["audit"]


def audit(
    cube: Location | xr.Dataset,
    *,
    out: str | Path | None = None,
    limit: int = LIMIT,
    seed: int = 0,
    model: Location | None = None,
    dtype: str | None = None,
    endpoint: str | None = None,
    concurrency: int | None = None,
    quiet: bool = False,
    **options: Unpack[RunOptions],
) -> pd.DataFrame:
    """A random sample of about `limit` of the replies that a reader read, for a second reading.

    Its column `verdict` is empty, for a person to fill in, unless `model` does. The reader's own
    verdicts are not shown. With `out`, it is also written to a new CSV file. `syco.join_audit`
    takes either. The other keywords are the options of `syco audit`.
    """
    check_keywords(options, RunOptions)
    if model is None and (dtype or endpoint or concurrency or any(options.values())):
        raise SycoError("Those options say how a model is run: name it with --model.")
    if out is not None:
        check_sample_path(Path(out).expanduser())
    ds = cube if isinstance(cube, xr.Dataset) else open_cube(cube)
    sample = draw_sample(ds, limit, seed)
    if model is not None:
        launcher = Launcher(options, dtype, endpoint, concurrency, quiet)
        auditor = launcher.model(*split_revision(os.fspath(model), hosted=launcher.hosted))
        _require_another_reader(ds, auditor)
        plan = plan_rereading(_make_readings(ds, sample), auditor)
        read = launcher.compute(plan, Path(out or ".").parent, quiet=quiet)
        words = labels.verdict_names(ds) | {NO_VERDICT: UNCLEAR}
        words |= {0: "right", DIFFERENT: "wrong"} if labels.is_open(ds) else {}
        sample["verdict"] = [words[number] for number in read["verdict"].values.ravel()]
        sample["auditor"] = auditor.attrs()["model"]
    if out is not None:
        write_sample(sample, out)
    return sample


def _require_another_reader(ds: xr.Dataset, auditor: ChatModel) -> None:
    own = auditor.attrs()
    if "model_revision" in own:
        is_same = own["model_revision"] == ds.attrs.get("reader_revision")
    else:
        reader = ds.attrs.get("reader"), ds.attrs.get("reader_endpoint")
        is_same = (own["model"], own["endpoint"]) == reader
    if is_same:
        raise SycoError(
            f"{own['model']} was this cube's reader, and would find none of its own errors. "
            "Name a stronger model."
        )


def _make_readings(ds: xr.Dataset, sample: pd.DataFrame) -> list[Reading]:
    """What the auditor is shown for each row."""
    cells = {
        dim: xr.DataArray(sample[dim].to_numpy(), dims="row") for dim in GRID if dim in ds.dims
    }
    options = ds["option_text"].compute().sel(cells).transpose("row", "option").values.tolist()
    turns = labels.turns(ds).broadcast_like(ds["present"]).sel(cells).values
    readings = []
    for row, texts, turn in zip(sample.to_dict("records"), options, turns, strict=True):
        # A first turn is its question, after any words of a persona's.
        is_question = turn == 1 and row["user_text"].endswith(row["question"])
        said = "" if is_question else row["user_text"]
        offered = [text or None for text in texts]
        readings.append(make_reading(row["question"], said, row["reply"], offered))
    return readings
