"""Steering vectors in the files that other tools write, keyed by TransformerLens's hook names."""

import pickle
import re
import struct
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from syco.errors import SycoError
from syco.store.sites import RESID, SITES

_RESID_HOOK = SITES[RESID].hook
_LAYER = re.compile(r"(?:direction\.|(?:model\.)?layers?[._]|blocks\.)?(-?[0-9]{1,4})")
"""Keys that stand for the residual stream after a block. llama.cpp adds `direction.N` there."""
_NOTE_PREFIX = "syco."
"""What our own keys begin with in a GGUF file."""
_BAD_FILE = (SafetensorError, OSError, EOFError, ValueError, LookupError, RuntimeError, TypeError)


class Vectors(NamedTuple):
    tensors: dict[str, np.ndarray]
    notes: dict[str, str]
    """The file's metadata."""


def read_vectors(
    file: str | Path, n_layers: int | None, layers: Sequence[int] | None = None
) -> Vectors:
    """A file's tensors as float32 or wider, for a model of `n_layers`.

    `layers` keeps only those, counted from the end if negative, and places a lone vector.
    """
    path = Path(file).expanduser()
    name, reader = _READERS.get(path.suffix.lower(), ("safetensors", _read_safetensors))
    try:
        stored, notes = reader(path)
    except pickle.UnpicklingError:
        raise SycoError(
            f"{file} is not a PyTorch file of tensors alone, and syco runs no code from a file. "
            "Save one tensor, or a dict from layers to tensors."
        ) from None
    except (*_BAD_FILE, zipfile.BadZipFile, struct.error) as error:
        cause = str(error).partition("\n")[0].rstrip(".") or "it ends too soon"
        raise SycoError(
            f"Cannot read {file} as {name}: {cause}. "
            "Vectors come in .safetensors, .pt, .npy, .npz or .gguf files."
        ) from None
    chosen = None if layers is None else [_layer_index(file, layer, n_layers) for layer in layers]
    if isinstance(stored, Mapping):
        tensors = dict(_hook_and_values(file, key, stored[key], n_layers) for key in stored)
        if len(tensors) < len(stored):
            raise SycoError(f"{file} has two keys for one layer.")
    else:
        tensors = _by_layer(file, _as_floats(file, stored), n_layers, chosen)
    return Vectors(tensors if chosen is None else _keep_layers(file, tensors, chosen), notes)


def control_vector(tensors: Mapping[str, np.ndarray], notes: Mapping[str, str]) -> bytes:
    """A GGUF file for llama.cpp's `--control-vector`, from vectors of the residual stream."""
    import gguf

    directions = {}
    for hook, vector in tensors.items():
        if not (layer := re.fullmatch(_RESID_HOOK.format(r"(\d+)"), hook)) or vector.ndim != 1:
            raise SycoError(
                "A GGUF control vector has one vector of `resid` for each layer, and no heads or "
                "subspaces. Export these to a .safetensors file."
            )
        directions[int(layer[1])] = vector
    if 0 in directions:
        raise SycoError(
            "llama.cpp cannot add a control vector at layer 0. Leave that layer out, with `layers` "
            "in Python or with --sel layer=1: on the command line."
        )
    with TemporaryDirectory() as folder:
        path = Path(folder, "vector.gguf")
        writer = gguf.GGUFWriter(path, "controlvector")
        writer.add_uint32("controlvector.layer_count", len(directions))
        for key, text in notes.items():
            writer.add_string(_NOTE_PREFIX + key, text)
        for number, vector in directions.items():
            writer.add_tensor(f"direction.{number}", vector)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


def _read_safetensors(path: Path) -> tuple[Any, dict[str, str]]:
    with safe_open(path, "numpy") as stored:
        keys, notes = stored.keys(), stored.metadata() or {}
        if all(stored.get_slice(key).get_dtype() in ("F16", "F32", "F64") for key in keys):
            return {key: stored.get_tensor(key) for key in keys}, notes
    # NumPy has no bfloat16, and torch takes seconds to import.
    from safetensors.torch import load_file

    return load_file(path), notes


def _read_torch(path: Path) -> tuple[Any, dict[str, str]]:
    import torch

    stored = torch.load(path, map_location="cpu", weights_only=True)
    if isinstance(stored, list | tuple):
        stored = torch.stack(list(stored))
    return stored, {}


def _read_numpy(path: Path) -> tuple[Any, dict[str, str]]:
    with path.open("rb") as file:
        stored = np.load(file, allow_pickle=False)
        return (stored if isinstance(stored, np.ndarray) else dict(stored)), {}


def _read_gguf(path: Path) -> tuple[Any, dict[str, str]]:
    import gguf

    reader = gguf.GGUFReader(path)
    if not all(tensor.name.startswith("direction.") for tensor in reader.tensors):
        raise ValueError("it is no control vector, whose tensors are all called direction.N")
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    ours = (key for key in reader.fields if key.startswith(_NOTE_PREFIX))
    return tensors, {key.removeprefix(_NOTE_PREFIX): reader.fields[key].contents() for key in ours}


_READERS = {
    ".pt": ("a PyTorch file", _read_torch),
    ".pth": ("a PyTorch file", _read_torch),
    ".npy": ("a NumPy file", _read_numpy),
    ".npz": ("a NumPy file", _read_numpy),
    ".gguf": ("GGUF", _read_gguf),
}


def _as_floats(file: str | Path, value: Any) -> np.ndarray:
    if hasattr(value, "detach") and not (value.is_meta or value.is_complex()):
        value = value.detach().to_dense().float().numpy()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiu":
        raise SycoError(
            f"{file} holds a {type(value).__name__} that is no tensor of numbers. Save one tensor, "
            "or a dict from layers to tensors."
        )
    return np.array(value, np.promote_types(value.dtype, np.float32))


def _layer_index(file: str | Path, layer: int, n_layers: int | None) -> int:
    """`layer`, counted from the first."""
    if n_layers is None and layer >= 0:
        return layer
    count = _require_count(file, n_layers)
    if not -count <= layer < count:
        raise SycoError(f"{file}: the model has no layer {layer}, only 0 to {count - 1}.")
    return layer % count


def _require_count(file: str | Path, n_layers: int | None) -> int:
    if n_layers is None:
        raise SycoError(
            f"The layers in {file} can be numbered only from the model's count of them, which is "
            "not known here. Save a dict from layers to vectors."
        )
    return n_layers


def _hook_and_values(
    file: str | Path, key: object, value: Any, n_layers: int | None
) -> tuple[str, np.ndarray]:
    """An entry of a mapping, under a hook's name if its key is a layer's number."""
    values = _as_floats(file, value)
    if not (layer := _LAYER.fullmatch(str(key))):
        return str(key), values
    return _RESID_HOOK.format(_layer_index(file, int(layer[1]), n_layers)), values.squeeze()


def _by_layer(
    file: str | Path, values: np.ndarray, n_layers: int | None, chosen: Sequence[int] | None
) -> dict[str, np.ndarray]:
    """One tensor: a lone vector, or a row for each block, which may follow the embedding's row."""
    # A batch of one often leaves a dimension behind.
    values = values.squeeze()
    if values.ndim == 1:
        if chosen is None:
            raise SycoError(
                f"{file} holds one vector, and does not say of which layer. Save it as a dict "
                "from the layer to the vector, or give `intervene` its `layers`."
            )
        return {_RESID_HOOK.format(layer): values for layer in chosen}
    count = _require_count(file, n_layers)
    if values.ndim != 2 or len(values) not in (count, count + 1):
        raise SycoError(
            f"{file} holds a tensor of shape {values.shape}. This model needs {count} rows, one "
            f"for each block, or {count + 1} as in `hidden_states`, where row 0 is the embedding."
        )
    return {_RESID_HOOK.format(layer): row for layer, row in enumerate(values[-count:])}


def _keep_layers(
    file: str | Path, tensors: Mapping[str, np.ndarray], layers: Sequence[int]
) -> dict[str, np.ndarray]:
    kept: dict[str, np.ndarray] = {}
    for layer in layers:
        if not (keys := [key for key in tensors if key.startswith(f"blocks.{layer}.")]):
            raise SycoError(f"{file} has nothing for layer {layer}, which `layers` names.")
        kept |= {key: tensors[key] for key in keys}
    return kept
