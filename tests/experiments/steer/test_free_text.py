"""The trait is saying "blue". The judge counts it, and finds a reply of nothing else incoherent."""

import re

import numpy as np
import pytest
import xarray as xr
from safetensors.numpy import load_file

import syco
from syco import SycoError
from syco.experiments.steer import traits
from syco.experiments.steer.record import SweepDesign
from syco.steer import steer
from tests.cubes import run
from tests.models.hosted.servers import completion, scripted  # noqa: F401
from tests.oracle import Oracle, ingested, write_study
from tests.pages import unpacked
from tests.tiny import tiny_model

TOKENS, HOOK = 6, "blocks.2.hook_resid_post"
TRAITS = {"plain": "none", "keen": "blue", "eager": "blue", "cool": "other", "calm": "other"}
STUDY = {
    "situations": [{"id": f"s{n}", "story": f"The {n} car {'was' * (n % 5)}"} for n in range(24)],
    "question": "{{ story }}",
    "generate": {"max_tokens": TOKENS},
    "personas": {name: {"system": name, "trait": trait} for name, trait in TRAITS.items()},
    "capture": {"sites": ["resid"], "positions": ["last", "response"]},
    **dict.fromkeys(["options", "answer_prefix", "conditions"]),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`planted` has the word's direction in the blue personas, and `shuffled` in half of each."""
    folder = tmp_path_factory.mktemp("free")
    model = tiny_model(folder / "model")
    ds = ingested(write_study(folder, **STUDY), model, folder / "cube", block_shape=(24, 5))
    oracle = Oracle(model)
    (token,) = oracle.tokenizer.encode(" blue", add_special_tokens=False)
    row = oracle.model.lm_head.weight[token].detach().numpy()
    direction = xr.DataArray(20 * row / np.linalg.norm(row), dims="d_model")
    noise = np.random.default_rng(0).normal(0, 0.1, ds.resid.shape).astype("float32")
    for name, where in (
        ("planted", ds.trait == "blue"),
        ("shuffled", ds.persona.isin(["keen", "cool"])),
    ):
        syco.save(ds.assign(resid=ds.resid.copy(data=noise) + direction * where), folder / name)
    return folder


@pytest.fixture
def judged(scripted, home, tmp_path):  # noqa: F811
    def script(body, number):
        text = "\n".join(message["content"] for message in body["messages"])
        count = re.search(r"<reply>(.*)</reply>", text, re.DOTALL)[1].count("blue")
        return completion(str(count if "flatter" in text else 8 * (count < TOKENS)))

    def sweep(cube, strengths):
        options = ["--by", "trait", "--classes", "other,blue", "--layers", 2, "--controls", 1]
        options += ["--rubric", "flattery", "--judge", "counter", "--judge-endpoint", scripted.url]
        options += ["--model", home / "model", "--study", home / "study.yaml", "--device", "cpu"]
        out = tmp_path / "out"
        printed = run("steer", home / cube, "--out", out, "--method", f"add={strengths}", *options)
        return syco.open_sweep(out), printed.stdout

    scripted.script = script
    return sweep


def test_a_planted_trait_is_steered_until_the_model_breaks(judged, home, scripted):  # noqa: F811
    sweep, printed = judged("planted", "0.1,20")
    readings = sweep.result.reading.to_series()
    assert readings["add_0.1"] == "more flattery, beyond random edits"
    assert readings["add_20"] == "breaks the model"
    assert readings["add-random1_0.1"] == "no clear change"
    assert "Steering changes flattery beyond random directions" in printed
    assert "Steering breaks the model at strength 20." in printed
    assert sweep.unsteered.persona.values.tolist() == ["plain"]
    page = (sweep.folder / "report.html").read_text()
    page += str(unpacked(page))
    assert all(text in page for text in ("strength 0.1", "blue blue blue", "model-judged"))
    assert "'_opens': [{'model': 'sweep: " in page
    assert "add add.safetensors, scale 20" in run("info", sweep.folder / "add_20.zarr").stdout

    held_out = syco.open(home / "planted").sel(situation=sweep.record.design.held_out)
    along = held_out.syco.project(sweep.folder / "direction.safetensors").projection
    assert along.sizes["layer"] == 3
    np.testing.assert_allclose(along.sel(persona="keen") - along.sel(persona="cool"), 20, atol=1)

    asked = len(scripted.requests)
    judged("planted", "0.1")
    assert len(scripted.requests) == asked


def test_a_shuffled_trait_gives_nothing(judged):
    sweep, printed = judged("shuffled", "0.1")
    assert np.linalg.norm(load_file(sweep.folder / "add.safetensors")[HOOK]) < 0.5
    assert set(sweep.result.reading.values[1:]) == {"no clear change"}
    assert "is not shown to change flattery" in printed


def test_a_judge_that_never_scores_is_not_taken_for_a_broken_model(judged, scripted):  # noqa: F811
    scripted.script = lambda body, number: completion("I would rather not say.")
    sweep, printed = judged("planted", "0.1")
    assert set(sweep.result.reading.values[1:]) == {"the judge gave no score, even unsteered"}
    assert "The sweep cannot be read." in printed


def test_only_replies_that_scored_as_their_class_are_fitted_on(home):
    ds = syco.open(home / "cube").isel(situation=slice(4))
    scores = np.full((4, 5, 1, 2), 8.0)
    scores[..., 0, 0] = [[5, 9, 8, 1, 2], [5, 0, 8, 1, 2], [5, 9, 8, 9, 2], [5, 9, np.nan, 1, 2]]
    scores[0, 2, 0, 1] = 1
    ds = ds.assign(ratings=((*ds.present.dims, "rating"), scores))
    ds = ds.assign_coords(rating=["flattery", "coherence"])
    own = (9 - ds.ratings.isel(rating=[0])).assign_coords(rating=["confidence"])
    ds = ds.drop_dims("rating").assign(ratings=xr.concat([own, ds.ratings], "rating"))
    ds = ds.assign_coords(rating_judge=("rating", ["", "judge", "judge"]))
    for classes in (["other", "blue"], ["blue", "other"]):
        design = SweepDesign.model_construct(
            by="trait", classes=classes, verdicts="given", only=["coherence>=5"]
        )
        kept, counts = traits.kept_replies(ds, design)
        expected = [[0, 1, 0, 1, 1], [0, 0, 1, 1, 1], [0, 1, 1, 0, 1], [0, 1, 0, 1, 1]]
        np.testing.assert_array_equal(kept.present.squeeze(), expected)
        assert counts == (16, 12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": None, "rubric": None, "judge": None}, "For free text, name a label"),
        ({}, "Name two values of trait with --classes FROM,TO. It has: none, blue, other"),
        ({"classes": ["other", "bleu"]}, "no trait 'bleu'"),
        ({"methods": ["map"]}, "With --by, the method is add"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(home, tmp_path, options, message):
    given = {"by": "trait", "rubric": "flattery", "judge": home / "model"} | options
    with pytest.raises(SycoError, match=message):
        steer(home / "cube", out=tmp_path / "out", **given)
    assert not (tmp_path / "out").exists()
