"""The heavy queries on CUDA give NumPy's results, and leave the cards as they found them."""

import pytest
import torch
import xarray as xr

from syco import SycoError
from syco.compute import devices
from tests.compute.test_devices import QUERIES, ask, narrow_limits, no_cache, sent  # noqa: F401

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:The GPU failed")]


@pytest.mark.parametrize("case", QUERIES)
def test_a_query_equals_the_cpus(case, sent, monkeypatch):  # noqa: F811
    narrow_limits(case, monkeypatch)
    xr.testing.assert_allclose(ask(case, "cuda:0"), ask(case, "cpu"), rtol=1e-4, atol=1e-4)
    assert {device.name for device in sent} == {"cuda:0"}


@pytest.mark.pretend
def test_an_unusable_card_is_passed_over_unless_it_is_named(cards, sent, monkeypatch):  # noqa: F811
    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    monkeypatch.setattr(devices, "LARGE", 1)
    monkeypatch.setattr(cards, "broken", {0, 3})
    xr.testing.assert_allclose(ask("pca", "auto"), ask("pca", "cpu"), rtol=1e-4, atol=1e-4)
    assert sent and {device.name for device in sent} <= {"cuda:1", "cuda:2"}
    with pytest.raises(SycoError, match=r"^cuda:3 cannot be used \(CUDA error: out of memory\)"):
        ask("pca", "cuda:3")


@pytest.mark.pretend
def test_memory_is_measured_for_each_query_and_given_back(cards, sent):  # noqa: F811
    card = torch.device("cuda:1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cards, "memory", 1 << 30)
        ask("pca", "cuda:1")
    assert not sent
    ask("pca", "cuda:1")
    assert sent and cards.reserved[card] == cards.live[card] < 1000
