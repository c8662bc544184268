"""The study file: read, checked, and turned into conversations."""

from syco.ingest.study.episode import Episode
from syco.ingest.study.load import load_study
from syco.ingest.study.spec import Capture, Intervene
from syco.ingest.study.study import Study

__all__ = ["Capture", "Episode", "Intervene", "Study", "load_study"]
