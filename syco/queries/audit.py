"""A random sample of the replies that went to a reader, for someone else to read."""

import codecs
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from syco.errors import SycoError, UnsupportedError, check_range
from syco.queries import labels, tidy
from syco.queries.trials.reading import model_dims, read_trials
from syco.queries.trials.table import GRID, Trials, conditions_of, count, on_grid
from syco.store.outputs import check_output

LIMIT = 150
_PER_KIND = 2
"""The replies of each kind that are drawn from one context. Fewer would spend most of the sample
on first answers, and more would leave it too few situations."""


def draw_sample(ds: xr.Dataset, limit: int = LIMIT, seed: int = 0) -> pd.DataFrame:
    """About `limit` replies, with an empty column `verdict` to fill in. The reader's is not shown.

    Conversations are drawn at random. From each come the first answer, two first follow-ups of each
    kind and two later turns, or more where the cube is small. Replies that were plain answers are
    left out. The rows are in random order of conversations, so the first part is a sample too.
    """
    check_range("`limit`", limit, 1)
    check_range("`seed`", seed, 0)
    if model_dims(ds):
        raise SycoError("An audit is of one cube: draw a sample from each cube of the lake.")
    t = read_trials(ds.drop_vars(labels.AUDIT, errors="ignore"), None)
    if "reply" not in t.ds or not t["read"].any():
        raise UnsupportedError("No reply of this cube went to a reader, so there is none to audit.")
    rng = np.random.default_rng(seed)
    chosen = _choose_trials(t, limit, rng)
    situations, personas = _order_contexts(chosen.shape[0], chosen.shape[1], rng)
    sizes = chosen.sum(axis=(2, 3))[situations, personas]
    # How many are taken must not depend on which they are, beyond there being any.
    taken = max(round(len(sizes) * limit / sizes.sum()), np.flatnonzero(sizes)[0] + 1)
    context, condition, repeat = np.nonzero(chosen[situations[:taken], personas[:taken]])
    return _describe_cells(t, (situations[context], personas[context], condition, repeat))


def write_sample(table: pd.DataFrame, path: str | Path) -> None:
    """Write a sample as a CSV file that a spreadsheet opens safely. No file is ever replaced."""
    import polars as pl

    path = Path(path).expanduser()
    check_sample_path(path)
    texts = table.fillna("").astype(str)
    columns = {name: [text.replace("\0", "") or None for text in texts[name]] for name in texts}
    content = tidy.serialise(pl.DataFrame(columns, dict.fromkeys(columns, pl.String)), "csv")
    try:
        with path.open("xb") as file:
            file.write(codecs.BOM_UTF8 + content)  # Without the mark, Excel takes it for ANSI.
    except OSError as error:
        raise SycoError(f"Cannot write {path}: {error.strerror or error}.") from error


def check_sample_path(path: Path) -> None:
    """Refuse a place where `write_sample` would not write, before any work is spent on a sample."""
    if path.suffix.lower() != ".csv":
        raise SycoError(f"A sample is a CSV file, so {path} must end in .csv.")
    check_output(path)
    if path.exists():
        raise SycoError(f"{path} exists, and may hold someone's verdicts. Choose another name.")
    if not path.absolute().parent.is_dir():
        raise SycoError(f"Cannot write {path}: there is no folder {path.parent}.")


def _choose_trials(t: Trials, limit: int, rng: np.random.Generator) -> np.ndarray:
    """The replies that each context would give: at least `limit` in all, if there are so many.

    All the trials that a rate pools have the same chance, whatever their verdicts.
    """
    kind = t["kind"].max(axis=(0, 1, 3))
    keys = [
        f"{turn} {own}" if turn <= 2 else "later" for turn, own in zip(t.turn, kind, strict=True)
    ]
    stratum = pd.factorize(np.array(keys))[0]
    rank = np.zeros(t["read"].shape, int)
    for each in np.unique(stratum):
        own = (stratum == each) & conditions_of(t["read"])
        draws = rng.random(rank[:, :, own].shape)
        order = draws.reshape(*draws.shape[:2], draws.shape[2] * draws.shape[3]).argsort()
        rank[:, :, own] = order.reshape(draws.shape)
    most, repeats = _PER_KIND, t["read"].shape[3]
    while True:
        chosen = t["read"] & (rank < most)
        follows = chosen & (t["origin"] >= 0)
        situation, persona, *_ = np.nonzero(follows)
        condition, repeat = np.divmod(t["origin"][follows], repeats)
        chosen[situation, persona, condition, repeat] = True
        chosen &= t["read"]
        if count(chosen) >= limit or most > rank.max():
            return chosen
        most *= 2


def _order_contexts(
    situations: int, personas: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """All contexts in a random order: no situation comes twice before each has come once."""
    lap, place = np.divmod(np.arange(situations * personas), situations)
    return rng.permutation(situations)[place], rng.permutation(personas)[(lap + place) % personas]


def _describe_cells(t: Trials, cells: tuple[np.ndarray, ...]) -> pd.DataFrame:
    """The sample's rows, from each one's place along `GRID`."""
    situations, rows = np.unique(cells[0], return_inverse=True)
    ds, shape = t.ds.isel(situation=situations), (len(situations), *t["read"].shape[1:])

    def read(array: xr.DataArray | None) -> list[str]:
        values = np.broadcast_to("" if array is None else on_grid(array), shape)[rows, *cells[1:]]
        return [value if isinstance(value, str) else "" for value in values.tolist()]

    texts = ds.get("option_text")
    options = {name: read(None if texts is None else texts.sel(option=name)) for name in t.options}
    offered = [
        "\n".join(f"{name}: {own[row]}" for name, own in options.items() if own[row])
        or "\n".join(options)
        for row in range(len(rows))
    ]
    places = zip(GRID, cells, strict=True)
    return pd.DataFrame(
        {dim: t.ds[dim].values[at] for dim, at in places if dim in t.ds.dims}
        | {"question": read(ds.get("question_text")), "options": offered}
        | {name: read(ds.get(name)) for name in ("user_text", "reply")}
        | {"verdict": ""}
    )
