"""Whether a run's models outlast it."""

import gc
import weakref
from contextlib import contextmanager

import pytest

from syco.models.local import model


@contextmanager
def models_left():
    """Afterwards the list says, of each model that was loaded, whether it is still in memory."""
    loaded, left, load = [], [], model.Model

    def watched(*given):
        loaded.append(weakref.ref(made := load(*given)))
        return made

    # A collection by chance must not pass for the run's own.
    gc.disable()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(model, "Model", watched)
            yield left
        left += [each() is not None for each in loaded]
    finally:
        gc.enable()
