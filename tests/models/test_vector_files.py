"""Steering vectors mean the same layers in every format, and in llama.cpp."""

import json
import os
import urllib.request

import gguf
import numpy as np
import pytest
import torch
import xarray as xr
from safetensors.torch import save_file
from scipy.special import expit, log_softmax

import syco
from syco.errors import SycoError
from syco.ingest import ingest
from syco.queries.export import FITTED_ON, read_directions
from syco.vector_files import read_vectors
from tests.models.hosted.servers import KEY, llama_server
from tests.oracle import assert_same_cube
from tests.study.studies import rows, write_study
from tests.tiny import tiny_model

LAYERS, WIDTH = 3, 32
# Each of these is exact in bfloat16.
STATES = torch.tensor(np.random.default_rng(0).integers(-16, 17, (LAYERS + 1, WIDTH)) / 8).float()
"""As `hidden_states`: the embedding, and then the output of each block."""
BLOCKS = STATES[1:]


def hook(layer):
    return f"blocks.{layer}.hook_resid_post"


def write_gguf(tensors, path):
    writer = gguf.GGUFWriter(path, "controlvector")
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def saved(path, value):
    if isinstance(value, bytes):
        path.write_bytes(value)
    elif path.suffix == ".npy":
        np.save(path, value)
    elif path.suffix == ".npz":
        np.savez(path, **value)
    else:
        {".gguf": write_gguf, ".safetensors": save_file}.get(path.suffix, torch.save)(value, path)
    return path


def directions(layers=(1, 2), **attrs):
    coords = {"layer": list(layers), "site": "resid"}
    return xr.DataArray(BLOCKS[list(layers)].numpy(), coords, ("layer", "d_model"), attrs=attrs)


@pytest.mark.parametrize(
    ("name", "value", "chosen", "layers"),
    [
        ("v.pt", STATES, None, [0, 1, 2]),
        ("v.pt", BLOCKS.bfloat16(), None, [0, 1, 2]),
        ("v.PTH", tuple(STATES[:, None]), [1], [1]),
        ("v.pt", torch.nn.Parameter(BLOCKS[2]), [-1], [2]),
        ("v.pt", {1: BLOCKS[1:2], -1: BLOCKS[2]}, None, [1, 2]),
        ("v.pt", {"model.layers.1": BLOCKS[1], "layer_2": BLOCKS[2]}, [2], [2]),
        ("v.npy", STATES.double().numpy(), None, [0, 1, 2]),
        ("v.npz", {"1": BLOCKS[1].numpy()}, None, [1]),
        ("v.gguf", {"direction.1": BLOCKS[1], "direction.2": BLOCKS[2].half()}, None, [1, 2]),
        ("v.safetensors", {hook(1): BLOCKS[1].bfloat16()}, None, [1]),
    ],
)
def test_every_form_gives_the_same_vectors(tmp_path, name, value, chosen, layers):
    found = read_vectors(saved(tmp_path / name, value), LAYERS, chosen).tensors
    assert {key: v.tolist() for key, v in found.items()} == {
        hook(layer): BLOCKS[layer].tolist() for layer in layers
    }


@pytest.mark.parametrize(
    ("name", "value", "chosen", "cause"),
    [
        ("v.pt", BLOCKS[0], None, "does not say of which layer"),
        ("v.pt", BLOCKS[:2], None, "needs 3 rows, one for each block, or 4"),
        ("v.pt", dict(enumerate(STATES)), None, "has no layer 3, only 0 to 2"),
        ("v.pt", {2: BLOCKS[2], -1: BLOCKS[2]}, None, "two keys for one layer"),
        ("v.pt", {1: BLOCKS[1]}, [2], "nothing for layer 2"),
        ("v.pt", {1: BLOCKS[1], "model": "tiny"}, None, "holds a str"),
        ("v.pt", BLOCKS.cfloat(), None, "no tensor of numbers"),
        ("v.npy", np.array([{}]), None, "Cannot read .* as a NumPy file"),
        ("v.gguf", {"output.weight": BLOCKS}, None, "no control vector"),
        ("v.txt", b"0.5 0.25 0.125 0.0625", None, r"Vectors come in \.safetensors, \.pt"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, name, value, chosen, cause):
    with pytest.raises(SycoError, match=cause):
        read_vectors(saved(tmp_path / name, value), LAYERS, chosen)


@pytest.mark.parametrize("suffix", [".pt", ".npy", ".npz", ".gguf", ".safetensors"])
def test_a_file_that_is_cut_short_is_one_clear_error(tmp_path, suffix):
    value = BLOCKS if suffix in (".pt", ".npy") else {"direction.1": BLOCKS[1].clone()}
    whole = saved(path := tmp_path / f"v{suffix}", value).read_bytes()
    for length in range(0, len(whole) - 32, 13):
        with pytest.raises(SycoError, match=path.name):
            read_vectors(saved(path, whole[:length]), LAYERS)


def test_a_pytorch_file_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(SycoError, match="runs no code"):
        read_vectors(saved(tmp_path / "v.pt", MakesFolder()), LAYERS)
    assert not (tmp_path / "ran").exists()


def test_a_study_is_edited_alike_from_any_file(tmp_path):
    model = tiny_model(tmp_path / "model")
    saved(tmp_path / "v.safetensors", {hook(1): BLOCKS[1].clone()})
    saved(tmp_path / "v.pt", STATES)
    syco.export(directions(), tmp_path / "v.gguf", layers=[1])

    def cube(name, **intervene):
        study = write_study(tmp_path, rows(1), intervene=intervene, capture={"sites": ["resid"]})
        ingest(study, model=model, out=tmp_path / name, quiet=True)
        return syco.open(tmp_path / name).compute()

    expected = cube("plain", add="v.safetensors")
    assert_same_cube(cube("torch", add="v.pt", layers=[1]), expected)
    assert_same_cube(cube("gguf", add="v.gguf"), expected)
    assert not np.allclose(cube("other", add="v.pt", layers=[2]).resid, expected.resid)


def test_a_control_vector_keeps_what_it_was_fitted_on(tmp_path):
    array = directions(**{FITTED_ON: json.dumps({"situations": ["caf\xe9"]})})
    xr.testing.assert_identical(read_directions(syco.export(array, tmp_path / "v.gguf")), array)


@pytest.mark.parametrize(
    ("array", "name", "cause"),
    [
        (directions([0, 1]), "v.gguf", "cannot add a control vector at layer 0"),
        (directions().assign_coords(site="mlp_out"), "v.gguf", "one vector of `resid`"),
        (directions().expand_dims(component=2), "v.gguf", "no heads or subspaces"),
        (directions(), "v.pt", r"Export to a \.safetensors or \.gguf file"),
    ],
)
def test_what_a_format_cannot_hold_is_not_written(tmp_path, array, name, cause):
    with pytest.raises(SycoError, match=cause):
        syco.export(array, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_llama_cpp_adds_each_vector_after_the_block_that_it_is_for(tmp_path):
    """The model has MLPs and no attention, so that a few lines compute it."""
    token, vocabulary, draw = 70, 262, np.random.default_rng(1).normal
    shapes = dict.fromkeys(("token_embd", "output"), (vocabulary, WIDTH))
    for layer in range(LAYERS):
        shapes |= {f"blk.{layer}.ffn_{name}": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    weights = {name: draw(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}

    def normed(x):
        return x / np.sqrt(np.mean(x**2) + 1e-5)

    def logprobs(added):
        x = weights["token_embd"][token]
        for layer in range(LAYERS):
            gate, up = (weights[f"blk.{layer}.ffn_{name}"] @ normed(x) for name in ("gate", "up"))
            x = x + weights[f"blk.{layer}.ffn_down"] @ (gate * expit(gate) * up)
            x = x + added.get(layer, 0)
        return log_softmax(weights["output"] @ normed(x))

    arguments = "--control-vector", syco.export(directions(), tmp_path / "v.gguf")
    body = json.dumps({"prompt": [token], "n_predict": 1, "n_probs": 20, "grammar": 'root ::= "a"'})
    with llama_server(tmp_path, *arguments, layers=LAYERS, weights=weights) as url:
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        request = urllib.request.Request(url.replace("v1", "completion"), body.encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            tops = json.load(answer)["completion_probabilities"][0]["top_logprobs"]
    ids, found = [top["id"] for top in tops], [top["logprob"] for top in tops]
    first, second = BLOCKS[1].numpy(), BLOCKS[2].numpy()
    np.testing.assert_allclose(found, logprobs({1: first, 2: second})[ids], atol=1e-3)
    assert np.abs(found - logprobs({0: first, 1: second})[ids]).max() > 0.3
