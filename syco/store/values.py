"""Users' arrays and attributes in the forms a cube stores, losing nothing and pickling nothing."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from syco.errors import SycoError


def stored_dtype(name: str, dtype: np.dtype) -> str:
    if dtype.kind in "OUT":
        return "str"
    # Sums of half-precision activations overflow, and widening them is exact.
    if dtype.name in ("float16", "bfloat16"):
        return "float32"
    if dtype.kind not in "biufMm" or dtype.itemsize > 8:
        raise SycoError(f"`{name}` has the type {dtype}: a cube holds numbers, times and text")
    return dtype.name


def settled(values: np.ndarray) -> np.ndarray:
    """`values`, with Python objects that are all numbers or all booleans as a plain array."""
    if values.dtype != object or any(isinstance(item, str) for item in values.flat):
        return values
    import pandas as pd

    kind = pd.api.types.infer_dtype(values.ravel(), skipna=True)
    if kind not in ("boolean", "integer", "floating", "mixed-integer-float"):
        return values
    missing = pd.isna(values)
    if missing.any():
        return np.where(missing, np.nan, values).astype(float)
    return np.array(values.tolist())


def as_text(name: str, values: np.ndarray) -> np.ndarray:
    """An object array of `str`, in which what is missing is empty, as it is all over a cube."""
    text = values.astype(object)
    if set(map(type, text.flat)) <= {str}:
        return text
    import pandas as pd

    text[pd.isna(text)] = ""
    for item in text.flat:
        if not isinstance(item, str):
            raise SycoError(
                f"`{name}` holds a Python {type(item).__name__} among its objects: "
                "make it all text or all numbers"
            )
    return np.array([str(item) for item in text.flat], object).reshape(text.shape)


def as_json(owner: str, attrs: Mapping[Any, Any]) -> dict[str, Any]:
    def plain(value: object) -> object:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        raise TypeError(f"a {type(value).__name__} is not a JSON value")

    result = {}
    for key, value in attrs.items():
        try:
            result[str(key)] = json.loads(json.dumps(value, default=plain))
        except (TypeError, ValueError) as error:
            raise SycoError(f"cannot store the attribute `{key}` of {owner}: {error}") from None
    return result
