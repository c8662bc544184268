"""Opening a location that may be a cube or a lake."""

import xarray as xr

from syco.store.catalogue import find_cubes
from syco.store.lake import open_lake
from syco.store.reader import open_cube
from syco.store.storage import Location, storage_at


def open_source(location: Location, study: str | None = None) -> xr.Dataset:
    """The cube at `location`, or else the cubes inside it, lined up along `model`."""
    inside = set(find_cubes(location)) - {str(storage_at(location))}
    return open_lake(location, study=study) if inside else open_cube(location)
