"""What an ingest refuses to resume or to copy from."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from syco.errors import SycoError
from syco.ingest import ingest
from tests.oracle import write_study
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("home") / "first")


def test_other_layers_of_one_file_are_another_edit(model, tmp_path):
    vectors = {f"blocks.{n}.hook_resid_post": np.ones(32, "f4") for n in range(2)}
    save_file(vectors, tmp_path / "v.safetensors")

    def run(layers, out, **options):
        edit = {"add": "v.safetensors", "layers": layers}
        study = write_study(tmp_path, intervene=edit, conditions=None)
        ingest(study, model=model, out=tmp_path / out, quiet=True, **options)

    run([0], "cube")
    with pytest.raises(SycoError, match="differs in intervene"):
        run([1], "cube")
    with pytest.raises(SycoError, match="made with another intervention"):
        run([1], "new", reuse=tmp_path / "cube")


def test_a_later_models_place_is_refused_before_the_first_model_runs(model, tmp_path):
    second = shutil.copytree(model, model.with_name("second"))
    taken = tmp_path / "lake" / f"{model.parent.name}--second.zarr"
    taken.mkdir(parents=True)
    (taken / "notes.txt").write_text("mine")
    with pytest.raises(SycoError, match="is not a cube and is not empty"):
        ingest(write_study(tmp_path), model=[model, second], out=tmp_path / "lake", quiet=True)
    assert list(taken.parent.iterdir()) == [taken]
