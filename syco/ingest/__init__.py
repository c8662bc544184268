"""Study file -> conversations -> prefix tree -> model -> blocks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from syco.ingest.api import ingest
    from syco.ingest.imported import import_answers

__all__ = ["import_answers", "ingest"]

_MODULES = {"ingest": "api", "import_answers": "imported"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'syco.ingest' has no attribute {name!r}")
    return getattr(import_module(f"syco.ingest.{_MODULES[name]}"), name)
