"""Steering: fit an edit on some situations, and test what it does to the answers on others."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from syco.steer.api import steer
    from syco.steer.sweep import Sweep, open_sweep

__all__ = ["RECORD", "Sweep", "open_sweep", "steer"]

RECORD = "steering.json"
"""The file that makes a folder a sweep."""

_MODULES = {"steer": "api", "Sweep": "sweep", "open_sweep": "sweep"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'syco.steer' has no attribute {name!r}")
    return getattr(import_module(f"syco.steer.{_MODULES[name]}"), name)
