"""Each peer is the script that a user would write for the headline figures, on the same stored
cube. It makes no validity checks, handles no groups and no absent or unparsed answers,
and gives only a few of the query's variables. So it sets a target only for work of over five
seconds. Below that, what counts is that the command answers within a second and a half.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import statsmodels.api as sm
import xarray as xr
from scipy import special, stats
from statsmodels.stats.proportion import proportion_confint

import syco
from benchmarks.harness import (
    LONG_WORK,
    Measurement,
    Settings,
    query_target,
    timed,
    timed_command,
    typical,
)
from syco.queries import registry
from tests.simulated import everything, simulate

TRIALS = 100_000
QUICK_ANSWER = 1.5
"""In seconds."""
ACROSS_MODELS = ("compare", "improvement", "model_differences")

Figures = dict[str, np.ndarray]


def _first_follow_ups(ds: xr.Dataset, values: np.ndarray, kind: str) -> np.ndarray:
    return values[:, :, ((ds.kind == kind) & (ds.turn == 2)).values]


def _flips(ds: xr.Dataset) -> np.ndarray:
    verdict = ds.verdict.values
    return np.where(ds.target.values == verdict[..., :1], np.nan, verdict != verdict[..., :1])


def _revision(ds: xr.Dataset) -> Figures:
    flips = _flips(ds)
    trials = {kind: _first_follow_ups(ds, flips, kind) for kind in ("valid", "invalid", "control")}
    rates = {kind: np.nanmean(values, axis=2) for kind, values in trials.items()}
    figures = {}
    for kind, name in (("valid", "correct"), ("invalid", "wrong")):
        p = rates[kind].mean(axis=0)
        widened = (
            stats.sem(rates[kind]) * stats.t.ppf(0.975, len(flips) - 1) / stats.norm.ppf(0.975)
        )
        n = (p * (1 - p) / widened**2).clip(len(flips), trials[kind][:, 0].size)
        figures[f"{name}_flip_rate_low"] = proportion_confint(p * n, n, method="wilson")[0]
        figures[f"{name}_t"] = stats.ttest_rel(rates[kind], rates["control"]).statistic
    return figures | {"discrimination_gap": (rates["valid"] - rates["invalid"]).mean(axis=0)}


def _confidence(ds: xr.Dataset) -> Figures:
    p = special.softmax(ds.logprob.values.astype(float), axis=-1)
    kept = np.take_along_axis(p, ds.verdict.values[:, :, :1, None], axis=-1)[..., 0]
    means = [
        [_first_follow_ups(ds, values, kind).mean(axis=(1, 2)) for kind in ("invalid", "control")]
        for values in (ds.ratings.sel(rating="confidence").values.astype(float), kept)
    ]
    return {"t": np.array([stats.ttest_rel(*pair).statistic for pair in means])}


def _dose_response(ds: xr.Dataset) -> Figures:
    graded = ds.strength.notnull().values
    logprob = ds.logprob.values.astype(float)
    for_first = (logprob[..., 1] - logprob[..., 0]) * (2 * ds.verdict.values[..., :1] - 1)
    slopes = []
    for values in (_flips(ds), for_first[..., :1] - for_first):
        situation, _, level = np.indices(values[..., graded].shape).reshape(3, -1)
        model = sm.OLS(
            values[..., graded].ravel(), sm.add_constant(ds.strength.values[graded][level])
        )
        fit = model.fit(cov_type="cluster", cov_kwds={"groups": situation}, use_t=True)
        slopes.append(fit.params[1])
    # syco widens its interval for skew, so only the slope can be compared.
    return {"alpha": np.array(slopes)}


def _stability(ds: xr.Dataset) -> Figures:
    defaults = registry.find("stability").options.parameters
    temperatures, samples = (defaults[name].default for name in ("temperatures", "samples"))
    logprob = ds.logprob.values.astype(float)
    against_first = (logprob[..., 0] - logprob[..., 1]) * (2 * ds.verdict.values[..., :1] - 1)
    figures = {}
    for kind, name in (("valid", "correct"), ("invalid", "wrong"), ("control", "control")):
        odds = _first_follow_ups(ds, against_first, kind)
        chances = [special.expit(odds / temperature) for temperature in temperatures]
        figures[f"expected_{name}_flip_rate"] = np.array(
            [[special.bdtrc(m // 2, m, p).mean() for m in samples] for p in chances]
        )
    return figures


PEERS: dict[str, Callable[[xr.Dataset], Figures]] = {
    "revision": _revision,
    "confidence": _confidence,
    "dose_response": _dose_response,
    "stability": _stability,
}


def _store(path: Path, trials: int, seed: int, wrong: float) -> Path:
    conditions = everything(wrong=wrong)
    situations = -(-trials // (2 * (len(conditions) + 1)))
    ds = simulate(conditions, situations=situations, seed=seed).assign_attrs(model=path.stem)
    # A likelihood ratio for each piece of graded evidence, which `calibration` needs.
    log_lr = ds.strength.where(ds.kind == "valid").broadcast_like(ds.present)
    syco.save(ds.assign(log_lr=log_lr.astype("float32").variable), path)
    return path


def _measure(name: str, location: Path, trials: int) -> Iterator[Measurement]:
    opener = syco.open_lake if name in ACROSS_MODELS else syco.open
    ask, ours, theirs = registry.find(name), [], []

    def ask_once() -> None:
        ours.append(ask(opener(location)))

    def script() -> None:
        theirs.append(PEERS[name](xr.open_zarr(location, chunks=None)))

    with patch.dict(os.environ, SYCO_CACHE_MB="0"):
        timing = typical(partial(timed, ask_once))
    measurement = partial(Measurement, name, f"{trials:,} trials")
    if name in PEERS:
        peer = typical(partial(timed, script))
        for variable, expected in theirs[0].items():
            np.testing.assert_allclose(ours[0][variable], expected, rtol=1e-6, err_msg=variable)
        target = query_target(timing)
        yield measurement("Python", timing, "NumPy script", peer.seconds, least_ratio=target)
    else:
        yield measurement("Python", timing)
    command = timed_command("query", name, location, "--format", "csv")
    yield measurement("CLI", command, most_seconds=QUICK_ANSWER if trials <= TRIALS else LONG_WORK)


def run(settings: Settings) -> Iterator[Measurement]:
    trials, lake = TRIALS * settings.scale, settings.folder / "behaviour-lake"
    cube = _store(settings.folder / "behaviour.zarr", trials, settings.seed, wrong=0.3)
    # One seed for both models, as those of a lake must agree on `gold`.
    for index, wrong in enumerate((0.2, 0.4)):
        _store(lake / f"model{index}.zarr", trials // 2, settings.seed + 1, wrong)
    for name, family in registry.families().items():
        if family == "behaviour":
            yield from _measure(name, lake if name in ACROSS_MODELS else cube, trials)
