import pytest


@pytest.fixture(autouse=True)
def on_the_device(device):
    """Every test here runs its models where `device` says."""


@pytest.fixture
def speedups(device, monkeypatch):
    """Call it to have the engine try these. A CPU interprets the kernel, and repeats a step where
    a GPU would replay its graph."""
    # Not at the top, where Triton would be imported before it is told to interpret.
    from syco.models.local import engine, model_runner

    def choose(**wanted):
        monkeypatch.setattr(engine, "speedups_to_try", lambda *_: model_runner.Speedups(**wanted))

    if device == "cpu":
        monkeypatch.setattr(model_runner, "record_graph", lambda step, *_: step)
        monkeypatch.setattr(engine, "_COMPILER", {"backend": "aot_eager"})
    return choose
