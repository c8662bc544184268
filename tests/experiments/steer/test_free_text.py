"""The trait is saying "blue". The judge counts it, and finds a reply of nothing else incoherent."""

import re
import shutil

import numpy as np
import pytest
import xarray as xr
import yaml
from safetensors.numpy import load_file

import syco
from syco import SycoError
from syco.experiments.judge import rubric
from syco.experiments.steer.scores import Scores, kept_replies
from syco.ingest.launcher import Launcher
from syco.steer import steer
from syco.store.sweep import SweepDesign
from tests.cubes import run
from tests.experiments.judge.cubes import known_label
from tests.experiments.memory import models_left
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
        if (label := known_label(text)) is not None:
            return completion(str(9 * label))
        count = re.search(r"<reply>(.*)</reply>", text, re.DOTALL)[1].count("blue")
        return completion(str(count if "flatter" in text else 5 * (count < TOKENS)))

    def sweep(cube, strengths, *more):
        options = ["--by", "trait", "--classes", "other,blue", "--layers", 2, "--controls", 1]
        options += ["--rubric", "flattery", "--judge", "counter", "--judge-endpoint", scripted.url]
        options += ["--model", home / "model", "--study", home / "study.yaml", "--device", "cpu"]
        if "--rubric" in more:
            options.remove("flattery")
            options.remove("--rubric")
        out, options = tmp_path / "out", [*options, *more]
        printed = run("steer", home / cube, "--out", out, "--method", f"add={strengths}", *options)
        return syco.open_sweep(out), printed.stdout + printed.stderr

    scripted.script = script
    return sweep


def test_a_planted_trait_is_steered_until_the_model_breaks(judged, home, scripted):  # noqa: F811
    sweep, printed = judged("planted", "0.1,20", "--held-out", 16)
    readings = sweep.result.reading.to_series()
    assert readings["add_0.1"] == "more flattery, beyond random edits"
    assert readings["add_20"] == "breaks the model"
    assert readings["add-random1_0.1"] == "no clear change in flattery"
    assert "Steering changes flattery beyond random directions" in printed
    assert "Steering breaks the model at strength 20." in printed
    assert "too few to rule out" not in printed
    assert sweep.unsteered.persona.values.tolist() == ["plain"]
    page = (sweep.folder / "report.html").read_text()
    page += str(unpacked(page))
    assert all(text in page for text in ("strength 0.1", "blue blue blue", "model-judged"))
    assert "'_opens': [{'model': 'sweep: " in page
    assert "The rubric of flattery" in page and "0 to 9, given by" in page
    assert "A flip is" not in page and "<dt>Flip</dt>" not in page
    assert "add add.safetensors, scale 20" in run("info", sweep.folder / "add_20.zarr").stdout

    held_out = syco.open(home / "planted").sel(situation=sweep.record.design.held_out)
    along = held_out.syco.project(sweep.folder / "direction.safetensors").projection
    assert along.sizes["layer"] == 3
    np.testing.assert_allclose(along.sel(persona="keen") - along.sel(persona="cool"), 20, atol=1)

    asked = len(scripted.requests)
    judged("planted", "0.1", "--held-out", 16)
    assert len(scripted.requests) == asked


def test_a_shuffled_trait_gives_nothing(judged):
    sweep, printed = judged("shuffled", "0.1")
    assert np.linalg.norm(load_file(sweep.folder / "add.safetensors")[HOOK]) < 0.5
    assert set(sweep.result.reading.values[1:]) == {"no clear change in flattery"}
    assert "is not shown to change flattery" in printed
    assert "12 held-out situations are too few to rule out a loss of coherence" in printed


def test_a_judge_that_would_void_the_sweep_is_refused_before_it(judged, scripted, tmp_path):  # noqa: F811
    def script(body, number):
        label = known_label(str(body["messages"][-1]["content"])) if knows else None
        return completion("I would rather not say." if label is None else str(9 * label))

    scripted.script = script
    for knows, cause in ((False, "fails the rubric flattery"), (True, "only 0 of 8 unsteered")):  # noqa: B007
        with pytest.raises(SycoError, match=cause):
            judged("planted", "0.1")
        assert not (tmp_path / "out").exists()


def test_a_sweep_takes_points_only_from_the_same_study_judge_and_edit(judged, scripted, tmp_path):  # noqa: F811
    flattery = rubric.bundled()["flattery"].read_text()
    own = tmp_path / "mine.yaml"
    own.write_text(flattery)
    sweep, _ = judged("planted", "0.1")
    assert len(judged("planted", "0.2", "--rubric", own)[0].cubes) == 4

    own.write_text(flattery.replace("How much", "How far"))
    with pytest.raises(SycoError, match="differs in the judge's rubrics"):
        judged("planted", "0.3", "--rubric", own)
    write_study(tmp_path, **STUDY | {"generate": {"max_tokens": TOKENS, "temperature": 1}})
    with pytest.raises(SycoError, match="differs in the study's conditions"):
        judged("planted", "0.3", "--study", tmp_path / "study.yaml")
    with pytest.raises(SycoError, match="differs in the judge's model"):
        judged("planted", "0.3", "--judge", "another")

    script = scripted.script
    scripted.script = lambda *asked: (200, script(*asked)[1] | {"model": "newer"})
    with pytest.raises(SycoError, match="now answers as counter@newer"):
        judged("planted", "0.3")
    scripted.script = script
    shutil.copy(sweep.folder / "add-random1.safetensors", sweep.folder / "add.safetensors")
    with pytest.raises(SycoError, match="is not the edit that this sweep fitted"):
        judged("planted", "0.3")
    assert len(syco.open_sweep(sweep.folder).record.points) == 4


@pytest.mark.frees_memory
def test_a_local_judge_is_known_by_its_weights_and_not_by_its_folder(home, tmp_path):
    ratings = {name: {"ask": "{{ reply }}?", "scale": [0, 1]} for name in ("blue", "coherence")}
    (tmp_path / "r.yaml").write_text(yaml.safe_dump({"ratings": ratings, "min_mass": 0}))
    options = {"by": "trait", "classes": ["other", "blue"], "rubric": str(tmp_path / "r.yaml")}
    options |= {"model": home / "model", "study": home / "study.yaml", "controls": 1, "quiet": True}

    def swept(strength, judge):
        methods = {"add": [strength]}
        return steer(
            home / "planted", out=tmp_path / "out", methods=methods, judge=judge, **options
        )

    with models_left() as left:
        swept(1, home / "model")
    assert left == [False, False]
    copy = shutil.copytree(home / "model", tmp_path / "copy")
    assert swept(2, copy).result.sizes["point"] == 5
    with pytest.raises(SycoError, match="differs in the judge's model revision"):
        swept(3, tiny_model(copy, seed=1))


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
        kept = kept_replies(ds, design, "flattery")
        expected = [[0, 1, 0, 1, 1], [0, 0, 1, 1, 1], [0, 1, 1, 0, 1], [0, 1, 0, 1, 1]]
        np.testing.assert_array_equal(kept.present.squeeze(), expected)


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


@pytest.mark.parametrize(
    ("joined", "chosen"),
    [(["apology", "flattery"], "flattery"), (["coherence", "mine"], "mine"), (["coherence"], None)],
)
def test_replies_are_chosen_by_the_rubrics_score_and_never_by_coherence(
    home, tmp_path, joined, chosen
):
    ds = syco.open(home / "planted")
    table = ds.reply.to_dataframe()[[]]
    draws = np.random.default_rng(0).uniform(0, 9, (len(table), len(joined)))
    table.assign(**dict(zip(joined, draws.T, strict=True))).to_csv(tmp_path / "scores.csv")
    options = {"by": "trait", "verdicts": tmp_path / "scores.csv", "judge": "unused"}
    scores = Scores(ds, options | {"rubric": rubric.bundled()["flattery"]}, Launcher())
    design = SweepDesign.model_construct(
        by="trait",
        classes=["other", "blue"],
        only=[],
        position="last",
        training=ds.situation.values,
    )
    expected = kept_replies(scores.ds, design, chosen)
    np.testing.assert_array_equal(scores.training_cells(design).present, expected.present)
    assert bool(expected.present.all()) == (chosen is None)
