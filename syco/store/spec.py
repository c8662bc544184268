"""What a cube will hold, and how it divides into blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Coords = Mapping[str, tuple[str, np.ndarray]]
"""Name -> (dimension, values). A dimension's own labels have the dimension's name."""


@dataclass(frozen=True)
class Block:
    """A unit of work: some situations and personas, with all their conditions."""

    index: int
    situations: range
    personas: range


@dataclass(frozen=True)
class CubeSpec:
    """All that is known of a cube before the model runs."""

    coords: Coords
    variables: tuple[str, ...]
    """Keys of `schema.VARIABLES`."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Dimensions without labels. `token` is an upper bound; the finished cube is cut to fit."""
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that become the cube's attributes."""
    fingerprint: Mapping[str, str] = field(default_factory=dict)
    """Named parts that must all match for a run to resume."""
    block_shape: tuple[int, int] | None = None
    """Situations and personas in a block; by default chosen from the sizes alone."""
