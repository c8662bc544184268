"""What an ingest refuses to resume or to copy from, and what it knows of its edit."""

import shutil
import warnings

import numpy as np
import pytest
from safetensors.numpy import save_file

import syco
from syco.errors import SycoError
from syco.ingest import ingest
from tests.oracle import ingested, write_study
from tests.steering import STUDY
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


def test_situations_that_the_edit_was_fitted_on_are_named(model, tmp_path, capsys):
    plain = ingested(write_study(tmp_path, **STUDY), model, tmp_path / "plain", (12, 1))
    fit = plain.isel(situation=slice(8), position=0).syco.probe(method="means", site="resid")
    syco.export(fit.direction, tmp_path / "v.safetensors")
    study = write_study(tmp_path, **STUDY, name="renamed", intervene={"add": "v.safetensors"})
    ingest(study, model=model, out=tmp_path / "edited", quiet=True)
    assert "The edit or adapter was fitted on 8 of these 12 situations" in capsys.readouterr().err
    edited = syco.open(tmp_path / "edited")
    with pytest.warns(UserWarning, match="after was fitted on 8 of its 12 situations"):
        edited.syco.improvement(plain)
    with warnings.catch_warnings(action="error", category=UserWarning):
        edited.drop_sel(situation=edited.fitted_situations).syco.improvement(plain)
