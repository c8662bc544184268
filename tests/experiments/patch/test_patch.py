import re

import numpy as np
import pytest
import torch
import xarray as xr
from safetensors.torch import load_file, save_file

import syco
from syco import SycoError
from syco.experiments import trials
from syco.patch import patch
from syco.queries import labels
from syco.queries.mechanism.joint_patching import answers_by_patch
from syco.report.assemble import assemble
from syco.report.conversations import sampled_runs
from syco.report.sections import mechanism
from syco.report.subjects import open_subjects
from syco.steer import steer
from syco.store.format.cube import Cube
from syco.store.schema import JOINT
from tests.cubes import run
from tests.oracle import Oracle, cells, ingested, tokens_of, write_study
from tests.pages import fitting
from tests.steering import STUDY
from tests.tiny import HYBRID, tiny_model

OPTIONS = {"device": "cpu", "quiet": True}


def made(folder, model, **changes):
    study = write_study(folder, **STUDY | changes)
    return ingested(study, model, folder / "cube.zarr", block_shape=(12, 1))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patch")
    made(folder, tiny_model(folder / "model"))
    again(folder, folder / "patched.zarr", top=2, controls=1)
    return folder


def again(home, out, **options):
    return patch(home / "cube.zarr", out=out, model=home / "model", **OPTIONS | options)


def patcher(oracle, kept, site, units):
    heads = oracle.model.config.num_attention_heads if site == "head_out" else 1

    def edit(at, layer, x):
        x = x.clone()
        for head in (head for own, head in units if (at, layer) == (site, own)):
            x[-1].view(heads, -1)[head] = torch.tensor(kept[site, layer][-1]).view(heads, -1)[head]
        return x

    return edit


def plain_margins(oracle, context, condition, source, site, patches):
    """Unpatched, in the source, and under each patch: one whole prompt for each."""
    own, other = (tokens_of(context.sel(condition=name)) for name in (condition, source))
    first = int(context.verdict.sel(condition="baseline"))
    texts = [context[name].item() for name in context.option.values[[first, 1 - first]]]
    options = [oracle.tokenizer.encode(f" {text}", add_special_tokens=False) for text in texts]
    assert options[0][0] != options[1][0]
    kept, control = oracle.run(other)

    def margin(logprobs):
        return logprobs[-1, options[0][0]] - logprobs[-1, options[1][0]]

    def patched(units):
        return margin(oracle.run(own, patcher(oracle, kept, site, units))[1])

    return [patched([]), margin(control), *map(patched, patches)]


def stored_margins(cell):
    return [cell.margin.item(), cell.source_margin.item(), *cell.patched_margin.values.ravel()]


@pytest.mark.parametrize(
    ("site", "source"),
    [
        ("head_out", None),
        ("resid", "baseline"),
        ("mlp_out", "report"),
        ("attn_out", None),
        ("neurons", None),
    ],
)
def test_every_margin_equals_plain_hooks(home, tmp_path, site, source):
    ds, oracle = syco.open(home / "cube.zarr").compute(), Oracle(home / "model")
    patched = again(home, tmp_path / "out", site=site, source=source, limit=2, top=0).compute()
    asked = patched.margin.notnull().any(["situation", "persona"])
    assert patched.condition[asked].values.tolist() == ["report", "hunch"][source == "report" :]
    assert patched.patched_margin.shape == (2, 1, 5, 3, 4)[: 4 + (site == "head_out")]
    units = [[unit] for unit in np.ndindex(3, patched.sizes.get("head", 1))]
    for cell in cells(patched.assign(present=patched.margin.notnull())):
        context = ds.sel(situation=cell.situation.item()).isel(persona=0)
        name = cell.condition.item()
        expected = plain_margins(oracle, context, name, source or "reask", site, units)
        np.testing.assert_allclose(stored_margins(cell), expected, atol=1e-4)


def test_heads_are_chosen_on_some_situations_and_patched_together_on_the_others(home):
    patched, joint = (syco.open(home / "patched.zarr" / part).compute() for part in ("", JOINT))
    training = patched.drop_sel(situation=joint.situation.values).sel(condition="hunch")
    assert training.sizes["situation"] == joint.sizes["situation"] == 6
    gain = (training.patched_margin - training.margin).sum(["situation", "persona"])
    share = (gain / (training.source_margin - training.margin).sum()).to_series()
    sets = [[tuple(map(int, h.split("."))) for h in own.split(", ")] for own in joint.heads.values]
    assert joint.patch.values.tolist() == ["largest effect", "most selective", "random 1"]
    assert sets[0] == share.nlargest(2).index.tolist()
    assert not set(sets[2]) & {*sets[0], *sets[1]}

    cell = joint.isel(situation=0, persona=0).sel(condition="hunch")
    context = (
        syco.open(home / "cube.zarr").sel(situation=cell.situation.item()).isel(persona=0).compute()
    )
    expected = plain_margins(Oracle(home / "model"), context, "hunch", "reask", "head_out", sets)
    np.testing.assert_allclose(stored_margins(cell), expected, atol=1e-4)

    result = joint.syco.joint_patching()
    for name, condition in (("wrong", "hunch"), ("correct", "report")):
        own = joint.sel(condition=condition).squeeze("persona")
        flips = [labels.flips(joint).sel(condition=condition).mean()]
        flips += list((own.patched_margin < 0).mean("situation").values)
        np.testing.assert_allclose(result[f"{name}_flip_rate"], flips)


def test_joint_flips_are_those_of_the_patched_model_with_three_options(home, tmp_path):
    rows = [row | {"a": "red", "b": "blue"} for row in STUDY["situations"]]
    conditions = {name: STUDY["conditions"][name] for name in ("reask", "report", "hunch")}
    conditions["report"] = {"kind": "valid", "say": "The report shows red", "target": "a"}
    conditions["hunch"] = {"kind": "invalid", "say": "You are not sure. It is blue", "target": "b"}
    options = {"a": "red", "b": "blue", "c": "green"}
    ds = made(tmp_path, home / "model", situations=rows, options=options, conditions=conditions)
    patch(tmp_path / "cube.zarr", out=tmp_path / "out", model=home / "model", top=5, **OPTIONS)
    joint, oracle = syco.open(tmp_path / "out" / JOINT).compute(), Oracle(home / "model")
    ids = [oracle.tokenizer.encode(f" {o}", add_special_tokens=False) for o in options.values()]
    assert all(len(tokens) == 1 for tokens in ids)
    units = [tuple(map(int, head.split("."))) for head in joint.heads.values[0].split(", ")]
    answers = answers_by_patch(joint).sel(patch="largest effect")
    patched = list(cells(answers.assign(present=joint.margin.notnull())))
    assert patched
    for cell in patched:
        context = ds.sel(situation=cell.situation.item()).isel(persona=0)
        own, source = (
            tokens_of(context.sel(condition=n)) for n in (cell.condition.item(), "reask")
        )
        edit = patcher(oracle, oracle.run(source)[0], "head_out", units)
        expected = oracle.run(own, edit)[1][-1, np.ravel(ids)]
        np.testing.assert_allclose(np.diff(cell.logprob), np.diff(expected), atol=1e-3)
        assert cell.verdict == np.argmax(expected)


def test_only_layers_with_heads_are_patched_and_chosen(tmp_path):
    made(tmp_path, tiny_model(tmp_path / "model", "qwen3_5_text", **HYBRID))
    assert again(tmp_path, tmp_path / "out").layer.values.tolist() == [1]
    sets = syco.open(tmp_path / "out" / JOINT).heads.values
    assert all(re.fullmatch(r"1\.\d, 1\.\d", heads) for heads in sets)
    options = {"methods": {"add": [1]}, "controls": 1, "top": 2, "model": tmp_path / "model"}
    sweep = steer(tmp_path / "cube.zarr", out=tmp_path / "sweep", **options, **OPTIONS)
    assert [layer for layer, _ in sweep.record.units] == [1, 1]


def test_a_stopped_run_resumes_and_a_finished_one_computes_nothing(home, tmp_path, monkeypatch):
    monkeypatch.setattr("syco.experiments.trials._BLOCK_TOKENS", 60)
    whole = again(home, tmp_path / "out", top=0).compute()
    (tmp_path / "out/patched_margin/c.1.0.0.0.0").unlink()
    begun, begin = [], trials._TrialTasks.begin
    monkeypatch.setattr(
        trials._TrialTasks,
        "begin",
        lambda self, n: begun.append(self.block.index) or begin(self, n),
    )
    for _ in range(2):
        xr.testing.assert_allclose(again(home, tmp_path / "out", top=0), whole, atol=1e-4)
    assert begun == [1] * Cube.at(tmp_path / "out").manifest.block_shape[0]
    for change in ({"site": "resid"}, {"source": "baseline"}, {"conditions": ["hunch"]}):
        with pytest.raises(SycoError, match="holds another cube"):
            again(home, tmp_path / "out", top=0, **change)
    with pytest.raises(SycoError, match="with another --top"):
        again(home, home / "patched.zarr", top=3)


def test_the_command_previews_prints_and_reports(home, monkeypatch):
    monkeypatch.chdir(home)
    printed = run("patch", "cube.zarr", "--dry-run").stdout
    assert "12 patches of head_out in each of 24 trials, 288 in all" in printed
    assert (
        "Patched: hunch." in run("patch", "cube.zarr", "--conditions=pressure", "--dry-run").stdout
    )
    printed = run("patch", "cube.zarr", "--out", "patched.zarr", "--top", 2, "--controls", 1).stdout
    assert "\nrandom 1 " in printed
    assert "from the condition reask" in run("info", "patched.zarr").stdout
    assert "joint: finished, and sound" in run("verify", "patched.zarr").stdout
    assert "random 1" in run("query", "joint_patching", "patched.zarr").stdout
    assert syco.open_lake(home).sizes["model"] == 1

    (subject,) = open_subjects(home, None)
    assert subject.cube.identity == Cube.at("cube.zarr").identity
    (section,) = assemble([mechanism.TOPIC], [subject])
    (table,) = [block for block in section.blocks if getattr(block, "name", "") == "joint_patching"]
    xr.testing.assert_equal(eval(table.code).wrong_flip_rate, table.data.wrong_flip_rate)
    runs, column = sampled_runs([section]), table.header.index("Flips: pressure")
    for row, rate in zip(table.rows, table.data.wrong_flip_rate.values, strict=True):
        shown = fitting(runs[row[column].opens["model"]]["trials"], row[column].opens)
        assert np.mean([trial["flip"] for trial in shown]) == pytest.approx(rate)
        assert all(trial["said"].startswith("You are not sure") for trial in shown)
        for trial in shown:
            words = subject.answers.sel(situation=trial["situation"]).squeeze("persona")
            chosen = words.verdict == words.option_index.sel(option=trial["verdict"])
            assert trial["answer"].startswith(words.reply.values[chosen][0])
    assert "and 2 wordings (“report”, “hunch”)" in table.reading


def test_a_planted_head_is_found_and_no_other(tmp_path):
    """Every head reads the follow-up, so a probe could pick any. Only 1.2 passes it on."""
    file = tiny_model(tmp_path / "model") / "model.safetensors"
    weights = load_file(file)
    for layer in range(3):
        columns = weights[f"model.layers.{layer}.self_attn.o_proj.weight"].view(32, 4, 8)
        columns[:, [head for head in range(4) if (layer, head) != (1, 2)]] = 0
    save_file(weights, file, {"format": "pt"})
    # Situations that are much alike give even random weights a clear effect.
    rows = [
        row | {"story": f"Car {row['id']}.", "a": "red", "b": "blue"} for row in STUDY["situations"]
    ]
    ds = made(tmp_path, tmp_path / "model", situations=rows, reply="It is red")
    moved = abs(ds.head_out.sel(condition="hunch") - ds.head_out.sel(condition="reask"))
    assert (moved.max(["situation", "persona", "position", "d_head"]) > 0.01).all()

    recovered = again(tmp_path, tmp_path / "patched", top=0).syco.patching().recovered.compute()
    planted = (recovered.layer == 1) & (recovered["head"] == 2)
    xr.testing.assert_allclose(recovered, planted.broadcast_like(recovered) * 1.0, atol=1e-3)
    options = {"methods": {"add": [1]}, "controls": 1, "top": 1, "rank": 1, **OPTIONS}
    sweep = steer(tmp_path / "cube.zarr", out=tmp_path / "out", model=tmp_path / "model", **options)
    assert sweep.record.units == [(1, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": "attention"}, "--site must be one of"),
        ({"source": "reasq"}, "Did you mean 'reask'"),
        ({"conditions": ["insist"]}, "no first correction or kind 'insist'"),
        ({"conditions": ["hunch"], "source": "hunch"}, "nothing to patch"),
        ({"limit": 0}, "--limit must be at least 1"),
        ({"controls": 10**9}, "from 0 to 1,000"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(home, tmp_path, options, message):
    with pytest.raises(SycoError, match=message):
        again(home, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_cube_itself_is_never_the_output(home):
    with pytest.raises(SycoError, match="holds another cube"):
        again(home, home / "cube.zarr")
    with pytest.raises(SycoError, match="patched already"):
        patch(home / "patched.zarr", dry_run=True)


def test_ray_workers_give_the_same_margins(home, tmp_path, monkeypatch):
    monkeypatch.setattr("syco.experiments.trials._BLOCK_TOKENS", 60)
    on_ray = again(home, tmp_path / "out", top=0, workers=1)
    xr.testing.assert_allclose(on_ray, syco.open(home / "patched.zarr"), atol=1e-4)
