import numpy as np
import pytest

from syco import SycoError, UnsupportedError
from tests.planted import chunked, noise_cube, rotation, with_absent


def hsic(x, y):
    """The unbiased estimate of Song and others (2012), equation 5."""
    n, (k, m) = len(x), (a @ a.T - np.diag((a * a).sum(1)) for a in (x, y))
    return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)


def test_it_equals_the_published_formula_on_the_shared_cells():
    a, b = (
        with_absent(noise_cube(8)),
        with_absent(noise_cube(10, layers=3, heads=2, seed=1), seed=1),
    )
    shared = a.present.values & b.present.values[:8]
    x = a.head_out.values[shared][:, 0, 1].reshape(shared.sum(), -1).astype(float)
    y = b.head_out.values[:8][shared][:, 0, 2].reshape(shared.sum(), -1).astype(float)
    result = chunked(a, 3).syco.similarity(b.isel(situation=slice(None, None, -1)))
    assert result.cka.dims == ("position", "layer", "other_layer")
    assert result.n == shared.sum()
    expected = hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))
    assert result.cka.values[0, 1, 2] == pytest.approx(expected, abs=1e-6)


def test_a_turned_scaled_and_shifted_layer_is_the_same():
    ds = noise_cube(300, dtype=float)
    turned = 3 * ds.resid.values @ rotation(12, np.random.default_rng(0)) + 1e4
    other = ds.assign(resid=ds.resid.copy(data=turned))
    result = ds.syco.similarity(other, site="resid", max_cells=600).squeeze().compute()
    assert result.n == 600
    np.testing.assert_allclose(np.diag(result.cka), 1, atol=1e-5)
    assert result.cka[0, 1] < 0.3
    assert result.null.max() < 0.3
    one = ds.sel(layer=1).syco.similarity(
        other.sel(layer=1, position="last"), site="resid", max_cells=50
    )
    assert one.cka.values.item() == pytest.approx(1, abs=1e-5)


def test_cells_that_share_only_a_label_are_refused():
    ds = noise_cube(8)
    keys = ds.present.copy(data=np.arange(1, ds.present.size + 1).reshape(ds.present.shape))
    ds, other = ds.assign(question_key=keys), ds.assign(question_key=keys + 1)
    for selection in ({}, {"condition": "baseline"}):
        with pytest.raises(SycoError, match="asked different things"):
            ds.sel(selection).syco.similarity(other.sel(selection))
    assert ds.syco.similarity(ds.isel(situation=[5, 1, 2])).n == 48
    assert ds.syco.similarity(other.drop_vars("question_key")).n == 128
    assert ds.sel(persona="p0").syco.similarity(ds.sel(persona="p1")).n == 64


def test_wide_noise_is_not_alike_and_shared_design_shows_in_the_null():
    a, b = (noise_cube(60, 1, {}, d_model=500, decay=0, seed=seed) for seed in (0, 1))
    assert abs(a.syco.similarity(b, site="resid").cka).max() < 0.08
    a, b = (noise_cube(20, d_model=100, decay=0, seed=seed) for seed in (0, 1))
    result = a.syco.similarity(b, site="resid").compute()
    assert result.cka.min() > 0.3
    np.testing.assert_allclose(result.cka, result.null, atol=0.05)


def test_cubes_with_nothing_in_common_are_refused():
    ds = noise_cube(8)
    with pytest.raises(UnsupportedError, match="both cubes hold"):
        ds.isel(situation=[0, 1]).syco.similarity(ds.isel(situation=[2, 3]))
