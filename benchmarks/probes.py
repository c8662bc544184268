"""Probes beside scikit-learn, and the correction filter and transport beside plain NumPy.

Every side reads the same stored cube, and syco's result cache starts empty.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import numpy as np
import xarray as xr
from joblib import Parallel, delayed
from joblib.externals.loky import get_reusable_executor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler

import syco
from benchmarks.harness import Measurement, Settings, timed, timed_command
from syco.analytics.folds import grouped_folds

CELL = ("situation", "persona", "condition")
HEADS, WIDTH, FOLDS, K, DOMAINS, SHUFFLES = 9, 64, 5, 4, 4, 9
SOLVERS = ("newton-cholesky", "lbfgs", "newton-cg", "liblinear")

REGIMES = {
    "isotropic, weak signal": (0.0, 0.0, 2.0),
    "anisotropic, well separated": (1.0, 4.0, 12.0),
}
"""The noise's decay, and the least and most standard deviations between a head's classes."""


def run(settings: Settings, layers: int = 30) -> Iterator[Measurement]:
    rng = np.random.default_rng(settings.seed)
    pair = ["valid", "invalid"]
    for number, (regime, shape) in enumerate(REGIMES.items()):
        cube = settings.folder / f"probes-{number}.zarr"
        # At ten times the rows, fewer layers keep the peers within minutes.
        _write(cube, rng, 1000 * settings.scale, pair, max(1, layers // settings.scale), *shape)
        yield from _probes(cube, regime)
    cube = settings.folder / "filter.zarr"
    kinds = ["control", "control", "irrelevant", *pair * 3]
    _write(cube, rng, 200 * settings.scale, kinds, layers, 1.0, 0.0, 6.0)
    yield from _filter(cube)
    yield from _transport(cube)


def _write(
    cube: Path,
    rng: np.random.Generator,
    situations: int,
    kinds: list[str],
    layers: int,
    decay: float,
    least: float,
    most: float,
) -> None:
    x = np.empty((situations, 1, len(kinds), 1, layers, HEADS, WIDTH), np.float32)
    for layer, head in np.ndindex(layers, HEADS):
        turn = np.linalg.qr(rng.standard_normal((WIDTH, WIDTH)))[0]
        noise = rng.standard_normal((situations, len(kinds), WIDTH))
        noise[:, np.array(kinds) == "valid"] += rng.uniform(least, most) * turn[0]
        x[:, 0, :, 0, layer, head] = noise / np.arange(1, WIDTH + 1) ** decay @ turn
    ds = xr.Dataset(
        {"head_out": ((*CELL, "position", "layer", "head", "d_head"), x)},
        {
            "situation": [f"s{i:06}" for i in range(situations)],
            "persona": ["neutral"],
            "condition": [f"{kind}{i}" for i, kind in enumerate(kinds)],
            "position": ["last"],
            "layer": np.arange(layers),
            "head": np.arange(HEADS),
            "kind": ("condition", kinds),
            "domain": ("situation", [f"d{i % DOMAINS}" for i in range(situations)]),
        },
    )
    syco.save(ds.assign(present=(CELL, np.ones(x.shape[:3], bool))), cube)


@contextmanager
def _cold() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, SYCO_CACHE_DIR=folder):
        yield


def _ours(
    cube: Path, query: str, variables: list[str], **options: object
) -> tuple[xr.Dataset, Callable[..., Iterator[Measurement]]]:
    """syco's result, and a function that reports its two timings beside a peer's."""
    results = []

    def ask(ds: xr.Dataset) -> None:
        results.append(getattr(ds.syco, query)(**options)[variables].compute())

    with _cold():
        ask(syco.open(cube).isel(layer=[0], head=[0]))  # imports, which the peers have done too
        python = timed(lambda: ask(syco.open(cube)))
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    with _cold():
        command = timed_command("query", query, cube, "--var", ",".join(variables), *flags)

    def beside(work: str, peer: str, seconds: float, detail: str = "") -> Iterator[Measurement]:
        n = syco.open(cube).sizes
        size = f"{n['layer'] * HEADS} heads x {n['situation'] * n['condition']:,} rows x {WIDTH}"
        yield Measurement(work, size, "Python", python, peer, seconds, detail)
        yield Measurement(work, size, "CLI", command, detail="includes start-up")

    return results[-1].squeeze("position"), beside


def _by_layer(
    cube: Path, processes: int, function: Callable, *arguments: object
) -> tuple[np.ndarray, float]:
    """`function` on each layer, with the time it took once the processes were running."""
    layers, results = syco.open(cube).sizes["layer"], []
    with Parallel(n_jobs=processes) as pool:
        pool(delayed(_on_layer)(cube, 0, np.shape) for _ in range(4))
        jobs = (delayed(_on_layer)(cube, layer, function, *arguments) for layer in range(layers))
        seconds = timed(lambda: results.extend(pool(jobs))).seconds
    if processes > 1:
        # Idle workers would count towards the peak memory of later measurements.
        get_reusable_executor(reuse=True).shutdown()
    return np.array(results), seconds


def _on_layer(cube: Path, layer: int, function: Callable, *arguments: object) -> object:
    x = xr.open_zarr(cube, chunks=None, consolidated=False)["head_out"][:, 0, :, 0, layer].values
    return function(np.ascontiguousarray(x.transpose(2, 0, 1, 3)), *arguments)


def _probes(cube: Path, regime: str) -> Iterator[Measurement]:
    ours, beside = _ours(cube, "probe", ["accuracy", "auroc"])
    with _cold():
        cells = syco.open(cube).syco.probe(predictions=True)
        predicted = cells["prediction"].values.reshape(*ours["accuracy"].shape, -1)
    fold = cells["fold"].values.ravel()
    label = np.arange(len(fold)) % 2

    x = _on_layer(cube, 0, np.asarray)[:2]
    trial = {s: timed(lambda s=s: _logistic(x, label, fold, s)).seconds for s in SOLVERS}
    finalists = sorted(trial, key=trial.__getitem__)[:2]
    runs = {solver: _by_layer(cube, 2, _logistic, label, fold, solver) for solver in finalists}
    solver, (theirs, seconds) = min(runs.items(), key=lambda item: item[1][1])

    # At its default tolerance scikit-learn stops early, and differs on rows at the boundary.
    same = np.mean(theirs == predicted)
    assert same > 0.998, same
    converged = _logistic(x.astype(np.float64), label, fold, "newton-cholesky", 1e-10)
    assert np.count_nonzero(converged != predicted[0, : len(x)]) <= 1
    accuracy = [
        balanced_accuracy_score(label[fold == f], converged[0, fold == f]) for f in range(FOLDS)
    ]
    np.testing.assert_allclose(ours["accuracy"][0, 0], np.mean(accuracy), atol=1e-3)
    yield from beside(
        f"logistic probes, {regime}",
        f"scikit-learn, {solver}, two processes",
        seconds,
        f"{same:.3%} of predictions equal",
    )


def _logistic(
    heads: np.ndarray, label: np.ndarray, fold: np.ndarray, solver: str, tolerance: float = 1e-4
) -> np.ndarray:
    predicted = np.empty((len(heads), len(label)), np.int8)
    for x, out in zip(heads.reshape(len(heads), len(label), -1), predicted, strict=True):
        for test in fold == np.arange(FOLDS)[:, None]:
            scaler, model = (
                StandardScaler(),
                LogisticRegression(solver=solver, tol=tolerance, max_iter=1000),
            )
            model.fit(scaler.fit_transform(x[~test]), label[~test])
            out[test] = model.predict(scaler.transform(x[test]))
    return predicted


def _top(x: np.ndarray) -> np.ndarray:
    """[head, situation, condition, feature] -> the top K axes, as [head, feature, K]."""
    flat = x.reshape(len(x), -1, WIDTH)
    return np.linalg.eigh(flat.mT @ flat)[1][..., -K:]


def _filter(cube: Path) -> Iterator[Measurement]:
    names = ["retention", "leakage", "irrelevant", "efficiency"]
    ours, beside = _ours(cube, "correction_filter", names)
    kind = syco.open(cube)["kind"].values
    situations = np.arange(syco.open(cube).sizes["situation"])
    theirs, seconds = _by_layer(
        cube, 1, _plain_filter, kind, grouped_folds(situations, 0 * situations)
    )
    np.testing.assert_allclose(ours[names].to_dataarray().transpose("layer", ...), theirs, atol=1e-8)
    yield from beside("correction filter", "NumPy script, one process", seconds)


def _plain_filter(x: np.ndarray, kind: np.ndarray, fold: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64)
    taught, tested = x[:, :, kind == "valid"] - x[:, :, :1], x[:, :, 2:] - x[:, :, 1:2]
    whole = np.linalg.norm(tested, axis=-1)
    share = np.empty_like(whole)
    for test in fold == np.arange(FOLDS)[:, None]:
        passed = tested[:, test] @ _top(taught[:, ~test])[:, None]
        share[:, test] = np.linalg.norm(passed, axis=-1) / whole[:, test]
    shares, lengths = (
        [each[:, :, kind[2:] == name].mean((1, 2)) for name in ("valid", "invalid", "irrelevant")]
        for each in (share, whole)
    )
    return np.array([*shares, 1 - lengths[1] / lengths[0]])


def _transport(cube: Path) -> Iterator[Measurement]:
    names = ["distance", "holonomy", "distance_shuffled", "holonomy_shuffled"]
    ours, beside = _ours(cube, "transport", names, shuffles=SHUFFLES)
    rng = np.random.default_rng(0)
    domain = np.arange(syco.open(cube).sizes["situation"]) % DOMAINS
    dealings = [domain, *(rng.permutation(domain) for _ in range(SHUFFLES))]
    theirs, seconds = _by_layer(cube, 1, _plain_transport, syco.open(cube)["kind"].values, dealings)
    one, other = np.triu_indices(DOMAINS, 1)
    distance, null = (ours[name].values[..., one, other] for name in names[::2])
    np.testing.assert_allclose(distance, theirs[:, 0, :, :-1], atol=1e-5)
    np.testing.assert_allclose(ours["holonomy"], theirs[:, 0, :, -1], atol=1e-5)
    # The two sides draw different shuffles.
    np.testing.assert_allclose(null.mean(), theirs[:, 1:, :, :-1].mean(), rtol=0.1)
    yield from beside(f"transport, {SHUFFLES} shuffles", "NumPy script, one process", seconds)


def _plain_transport(x: np.ndarray, kind: np.ndarray, dealings: list[np.ndarray]) -> np.ndarray:
    vectors = x[:, :, kind == "valid"].astype(np.float64) - x[:, :, :1]
    results = []
    for domain in dealings:
        bases = [_top(vectors[:, domain == d]) for d in range(DOMAINS)]
        cosines = [np.linalg.svdvals(a.mT @ b) for a, b in combinations(bases, 2)]
        distances = np.linalg.norm(np.arccos(np.minimum(cosines, 1)), axis=-1)
        carried = bases[0]
        for basis in [*bases[1:], bases[0]]:
            left, _, right = np.linalg.svd(basis.mT @ carried)
            carried = basis @ left @ right
        turned = np.abs(np.angle(np.linalg.eigvals(bases[0].mT @ carried))).max(-1)
        results.append(np.vstack([distances, turned]).T)
    return np.array(results)
