"""`pytest --gpu real` and `--gpu pretend`: the tests that are marked for CUDA, on cuda:0.

Pretending changes torch for the whole process, so those tests have a run of their own.
"""

import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--gpu", choices=["real", "pretend"], help="run the CUDA tests, and no others")


def pytest_configure(config):
    # Triton reads this when it is imported, which torch may do at any time.
    os.environ["TRITON_INTERPRET"] = "0" if config.getoption("gpu") else "1"


def pytest_collection_modifyitems(config, items):
    def runs(item):
        marks = {mark.name for mark in item.iter_markers()}
        match config.getoption("gpu"):
            case "real":
                return bool(marks & {"gpu", "cuda"}) and "pretend" not in marks
            case "pretend":
                return bool(marks & {"gpu", "cuda", "pretend"}) and "real" not in marks
        return not marks & {"cuda", "pretend"}

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)


@pytest.fixture(scope="session", autouse=True)
def cards(request):
    """The state of the pretend GPUs; None in any other run."""
    if request.config.getoption("gpu") != "pretend":
        return None
    import torch

    try:
        from tests.gpu.pretend import install

        return install()
    except Exception as error:
        pytest.fail(
            f"The pretend GPUs lean on private names of torch, and {torch.__version__} breaks them "
            f"({error!r}). That says nothing about syco: mend tests/gpu/pretend."
        )


@pytest.fixture
def device(request, cards, monkeypatch):
    """Where `tests.oracle` runs models. On CUDA the test also fails if a speed-up is dropped, or
    if launching a pass waits for a pretend GPU."""
    from syco.models.local.engine import TorchEngine
    from syco.models.local.scheduler import TreeScheduler
    from tests import oracle

    if not request.config.getoption("gpu"):
        yield "cpu"
        return
    monkeypatch.setattr(oracle, "DEVICE", "cuda:0")
    notices, waits, start = [], [], TorchEngine._start

    def watching(launch):
        def watched(*arguments):
            before = len(cards.waits)
            pending = launch(*arguments)
            waits.extend(cards.waits[before:])
            return pending

        return watched

    def started(engine):
        start(engine)
        notices.append(engine.notices)
        if cards and isinstance(engine.tree, TreeScheduler):
            runner = engine.tree._runner
            for name in ("prefill", "decode", "patch"):
                setattr(runner, name, watching(getattr(runner, name)))

    monkeypatch.setattr(TorchEngine, "_start", started)
    yield "cuda:0"
    assert not set(waits)
    if not request.node.get_closest_marker("drops_speedups"):
        assert not [line for lines in notices for line in lines if "Going on without" in line]
