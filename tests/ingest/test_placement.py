import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from syco.errors import SycoError
from syco.ingest import placement
from syco.ingest.hardware import Hardware, Machine
from syco.ingest.placement import Placement, place
from syco.ingest.ray import client

ONE, TWO = ("cuda:0",), ("cuda:0", "cuda:1")
HEAD = "127.0.0.1:6379"


def placed(nodes, bfloat16=True, limit="", **options):
    hardware = Hardware(tuple(Machine(*node) for node in nodes), bfloat16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", limit)
        here = Hardware((Machine(1),)) if "address" in options else hardware
        patch.setattr(client, "cluster_hardware", lambda address: hardware)
        patch.setattr(placement, "this_machine", lambda with_gpus: here)
        return place(**options)


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([(8, 0)], {}, Placement()),
        ([(8, 0)], {"workers": 1}, Placement(actors=1, threads=8)),
        ([(8, 0)], {"workers": 3}, Placement(actors=3, threads=2)),
        ([(8, 0)], {"workers": 2, "limit": "1"}, Placement(actors=2, threads=1)),
        ([(8, 0)], {"workers": 2, "limit": "8"}, Placement(actors=2, threads=4)),
        ([(2, 0)], {"workers": 4}, Placement(actors=4, threads=1)),
        ([(8, 4)], {"device": "cpu"}, Placement()),
        ([(8, 1)], {}, Placement(ONE, "bfloat16")),
        ([(8, 1)], {"bfloat16": False}, Placement(ONE, "float32")),
        ([(8, 1)], {"workers": 1}, Placement(ONE, "bfloat16", 1, 8)),
        ([(8, 4)], {}, Placement(ONE, "bfloat16", 4, 2)),
        ([(8, 4)], {"device": "cuda:3"}, Placement(("cuda:3",), "bfloat16")),
        ([(8, 5)], {"gpus_per_worker": 2}, Placement(TWO, "bfloat16", 2, 4)),
        ([(8, 2)], {"gpus_per_worker": 2}, Placement(TWO, "bfloat16")),
        ([(0, 0), (8, 0), (4, 0)], {"address": HEAD}, Placement(actors=2, threads=4, address=HEAD)),
        (
            [(4, 0), (8, 3), (8, 3)],
            {"address": HEAD, "gpus_per_worker": 2},
            Placement(TWO, "bfloat16", 2, 8, HEAD),
        ),
    ],
)
def test_defaults(nodes, options, expected):
    assert placed(nodes, **options) == expected


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ([(8, 0)], {"device": "gpu"}, "--device must be"),
        ([(8, 0)], {"device": "cuda"}, "no CUDA GPU"),
        ([(8, 0)], {"gpus_per_worker": 1}, "no CUDA GPU"),
        ([(8, 0)], {"workers": 0}, "--workers must be"),
        ([(8, 2)], {"gpus_per_worker": 0}, "at least 1"),
        ([(8, 2)], {"device": "cuda:2"}, "no cuda:2"),
        ([(8, 2)], {"device": "cuda:1", "workers": 2}, "CUDA_VISIBLE_DEVICES"),
        ([(8, 2)], {"device": "cpu", "gpus_per_worker": 1}, "does not go with"),
        ([(8, 2)], {"workers": 3}, "room for 2"),
        ([(8, 2), (8, 2)], {"address": HEAD, "gpus_per_worker": 3}, "largest node has 2"),
        ([(2, 0)], {"address": HEAD, "workers": 3}, "2 CPUs"),
        ([(0, 0)], {"address": HEAD}, "0 CPUs"),
    ],
)
def test_refusals(nodes, options, message):
    with pytest.raises(SycoError, match=message):
        placed(nodes, **options)


@given(st.lists(st.integers(1, 64), min_size=1, max_size=5), st.data())
def test_a_cluster_has_room_for_the_cpus_that_its_workers_reserve(cores, data):
    workers = data.draw(st.integers(1, sum(cores)))
    threads = placed([(n, 0) for n in cores], address=HEAD, workers=workers).threads
    assert sum(n // threads for n in cores) >= workers > sum(n // (threads + 1) for n in cores)


@pytest.mark.parametrize(("majors", "dtype"), [([9, 8], "bfloat16"), ([8, 7], "float32")])
def test_bfloat16_needs_every_gpu_to_have_it(monkeypatch, majors, dtype):
    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: len(majors),
        get_device_capability=lambda gpu: (majors[gpu], 0),
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    assert place().dtype == dtype


def test_on_windows_one_process_does_the_work(monkeypatch):
    monkeypatch.setattr(placement, "sys", SimpleNamespace(platform="win32"))
    assert placed([(8, 4)]) == Placement(ONE, "bfloat16")
    assert placed([(8, 4)], gpus_per_worker=2) == Placement(TWO, "bfloat16")
    with pytest.raises(SycoError, match="run syco in WSL"):
        placed([(8, 4)], workers=2)
