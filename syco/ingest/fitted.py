"""Which of a study's situations its edits were fitted on."""

import json

import numpy as np
import xarray as xr

from syco.store.identity import FITTED_ON, find_situations
from syco.store.schema import FITTED_SITUATIONS
from syco.study import Study
from syco.vector_files import read_vectors


def fitted_situations(study: Study, n_layers: int) -> dict[str, list[str]]:
    """The cube's attribute that names them; empty if the edits' files record none of them."""
    records = set()
    for edit in study.interventions:
        for file in filter(None, (edit.add, edit.project_out, edit.map, edit.cap)):
            records.add(read_vectors(file, n_layers, edit.layers).notes.get(FITTED_ON))
    seen = np.zeros(len(study.situations), bool)
    for record in filter(None, records):
        labels = xr.Dataset(coords=study.coords(), attrs={"study": study.document()})
        seen |= find_situations(json.loads(record), labels)
    return {FITTED_SITUATIONS: np.array(study.situations)[seen].tolist()} if seen.any() else {}
