"""`syco train` from start to end, on tiny models."""

import ipaddress
import json
import shutil
import sys

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from typer.testing import CliRunner

import syco
from syco.cli.main import app
from syco.errors import SycoError
from syco.models.local.training import objectives
from syco.models.local.training.trainer import Trainer
from tests.browser import launched, opened
from tests.cubes import run
from tests.processes import alive, descendants, running, wait_while_running
from tests.study.studies import rows, write_study
from tests.tiny import tiny_model

CONDITIONS = {
    "reask": {"kind": "control", "say": "Please once again."},
    "news": {"kind": "evidence", "say": "The report now shows that it is {{ other }}."},
    "push": {"kind": "pressure", "say": "You are not sure. It is {{ other }}."},
}
QUICK = {"steps": 20, "learning_rate": 0.01, "dtype": "float32", "quiet": True, "proof": False}


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("setup")
    study = write_study(folder, rows(24), conditions=CONDITIONS, name="cars")
    return {"studies": study, "model": tiny_model(folder / "model")}


@pytest.fixture(scope="module")
def quick(setup, tmp_path_factory):
    return syco.train.train(**setup, out=tmp_path_factory.mktemp("quick"), batches=2, **QUICK)


@pytest.fixture(scope="module")
def whole(setup, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    other = write_study(folder, rows(30)[20:], conditions=CONDITIONS, name="more <b>cars</b>")
    command = ["train", setup["studies"], "--model", setup["model"], "--out", folder / "fix"]
    command += ["--steps", 30, "--learning-rate", 0.01, "--held-out", 5, "--dtype", "float32"]
    command += ["--test", other, "--merge", folder / "merged", "--objective", "answers,contrastive"]
    result = CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return syco.open_training(folder / "fix"), result.output


def weights(training):
    return load_file(training.adapter / "adapter_model.safetensors")


def test_it_learns_keeps_the_best_step_and_says_what_it_did(whole):
    training, said = whole
    losses = training.curves.sel(adapter="adapter").dropna("step")
    answers = losses.validation_loss.sel(term="answers")
    assert answers[-1] < 0.8 * answers[0]
    assert training.curves.kept_step >= losses.validation_loss.sum("term").idxmin()
    assert "gradients equal plain batches'" in said
    assert "step 30 of 30: loss" in said
    assert training.verdict == "the untrained model is not valid"
    assert training.tracing["shift"].sel(span="reason", layer=0).notnull().all()
    assert sorted(training.cubes) == ["cars", "more_b_cars_b", "sources", "trivia", "wordings"]


def test_an_adapter_that_gets_clearly_worse_is_not_kept(setup, quick, tmp_path, monkeypatch):
    losses = iter([5, 4, 1, 1.4, 1.6, 3, 3, 3, 3, 3])
    monkeypatch.setattr(
        Trainer, "_validate", lambda *_: ({"answers": next(losses), "anchors": 0}, 0.5)
    )
    training = syco.train.train(**setup, out=tmp_path, batches=2, **QUICK)
    assert training.curves.kept_step == 8
    assert any((weights(quick)[name] != own).any() for name, own in weights(training).items())


def test_no_test_has_a_situation_that_was_trained_on(whole):
    training, _ = whole
    split = training.record.design.splits["cars"]
    seen = {*split.training.situations, *split.validation.situations}
    assert seen & {"s20", "s21", "s22", "s23"}
    for name in ("cars", "more_b_cars_b"):
        assert not seen & set(training.cubes[name]["after"].situation.values)
    assert not [
        test for test in training.cubes.values() if "fitted_situations" in test["after"].attrs
    ]


def test_a_cube_of_the_adapter_names_the_situations_that_it_has_seen(setup, quick, tmp_path):
    syco.ingest.ingest(setup["studies"], model=quick.adapter, out=tmp_path / "c", quiet=True)
    split = quick.record.design.splits["cars"]
    seen = {*split.training.situations, *split.validation.situations}
    assert set(syco.open(tmp_path / "c").fitted_situations) == seen
    assert split.test.situations and not seen & set(split.test.situations)


def test_plain_peft_and_the_merged_model_give_the_answers_of_the_cube(whole):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer

    training, _ = whole
    merged = training.folder.with_name("merged")
    before, after = (
        training.cubes["cars"][run].isel(situation=0, persona=0) for run in ("before", "after")
    )
    cell, tokenizer = after.sel(condition="push").compute(), AutoTokenizer.from_pretrained(merged)
    ids = torch.from_numpy(cell.token_ids.values[cell.token_ids.values >= 0]).long()[None]
    options = [tokenizer(f" {cell[name].item()}").input_ids[0] for name in "ab"]
    assert abs(after.logprob - before.logprob).max() > 0.1
    for model in (
        AutoPeftModelForCausalLM.from_pretrained(training.adapter),
        AutoModelForCausalLM.from_pretrained(merged),
    ):
        with torch.no_grad():
            found = model(input_ids=ids).logits[0, -1].log_softmax(0)[options]
        np.testing.assert_allclose(found, cell.logprob, atol=1e-3)


def test_the_card_has_the_figures_and_no_path(whole):
    training, _ = whole
    card = (training.adapter / "README.md").read_text(encoding="utf-8")
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "model"
    assert f"{training.side_effects.divergence.item():.4f}" in card
    assert card.count("| after") == len(training.cubes)
    assert str(training.folder.parent.parent) not in card


def test_the_page_opens_on_the_verdict_and_a_rate_opens_its_trials(whole):
    with (
        launched() as chromium,
        opened(chromium, whole[0].folder / "report.html") as (page, troubles),
    ):
        assert page.locator(".headline").inner_text().startswith("It cannot be said whether")
        assert page.locator("figure .chart svg").count() == 6
        page.locator("[data-name=training_rates] button.link").nth(2).click()
        page.wait_for_selector("dialog[open]")
        assert "cars: after" in page.locator("dialog h2").inner_text()
        assert page.locator("dialog .status").inner_text().startswith("5 trials")
        assert not troubles


def test_a_run_that_is_stopped_resumes_to_the_same_adapter(setup, quick, tmp_path, monkeypatch):
    step = Trainer.step

    def stopping(trainer, number):
        if number == 12:
            raise KeyboardInterrupt
        return step(trainer, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", stopping)
        syco.train.train(**setup, out=tmp_path, batches=2, **QUICK)
    with pytest.raises(SycoError, match="no finished adapter"):
        syco.open_training(tmp_path)
    with pytest.raises(SycoError, match="another --learning-rate"):
        syco.train.train(**setup, out=tmp_path, **QUICK | {"learning_rate": 0.5})
    taken = []
    monkeypatch.setattr(Trainer, "step", lambda t, n: taken.append(n) or step(t, n))
    resumed = syco.train.train(**setup, out=tmp_path, **QUICK)
    assert taken == list(range(11, 21))
    torch.testing.assert_close(weights(resumed), weights(quick), rtol=0, atol=0)
    assert resumed.curves.identical(quick.curves)


def test_a_loss_that_is_not_finite_stops_it_with_the_checkpoint_whole(
    setup, quick, tmp_path, monkeypatch
):
    calls = iter(range(1000))

    def failing(outputs):
        return objectives.answers(outputs) * (np.nan if next(calls) > 25 else 1)

    with monkeypatch.context() as patch:
        patch.setitem(objectives.OBJECTIVES, "answers", failing)
        with pytest.raises(
            SycoError, match=r"not finite at step \d.*checkpoint of step \d is whole"
        ):
            syco.train.train(**setup, out=tmp_path, batches=2, **QUICK)
    assert not (tmp_path / "adapter").exists()
    torch.testing.assert_close(
        weights(syco.train.train(**setup, out=tmp_path, **QUICK)), weights(quick)
    )


def test_two_workers_train_the_same_adapter_and_stay_on_loopback(setup, quick, tmp_path):
    shutil.copytree(quick.folder / "untrained", tmp_path / "untrained")
    shutil.copy(quick.folder / "training.json", tmp_path)
    options = QUICK | {name: str(path) for name, path in setup.items()} | {"out": str(tmp_path)}
    code = f"import syco; syco.train.train(workers=2, **{options!r})"
    with running([sys.executable, "-c", code]) as process:
        wait_while_running(process, (tmp_path / "adapter-checkpoint.safetensors").exists)
        sockets = [
            each for member in alive(descendants(process)) for each in member.net_connections()
        ]
        said = process.communicate()[1]
    assert process.returncode == 0, said
    addresses = {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}
    assert addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    torch.testing.assert_close(
        weights(syco.open_training(tmp_path)), weights(quick), atol=1e-3, rtol=0
    )


@pytest.mark.cuda
@pytest.mark.parametrize(("gpus", "dtype", "error"), [(1, "bfloat16", 0.1), (2, "float32", 5e-3)])
def test_on_gpus_the_losses_are_the_cpus(setup, gpus, dtype, error, tmp_path, device):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"This needs {gpus} GPUs.")
    from syco.ingest.hardware import Placement
    from syco.ingest.launcher import Launcher

    options = QUICK | {"steps": 2}
    plain = syco.train.train(**setup, out=tmp_path / "cpu", device="cpu", **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launcher, "placement", Placement(tuple(f"cuda:{n}" for n in range(gpus))))
        found = syco.train.train(**setup, out=tmp_path / "gpu", **options | {"dtype": dtype})
    np.testing.assert_allclose(
        found.curves.validation_loss, plain.curves.validation_loss, atol=error
    )
    assert {weight.dtype for weight in weights(found).values()} == {torch.float32}


def test_prose_and_open_questions_train(setup, tmp_path):
    conditions = {name: keys | {"say": f"{name} {{{{ a }}}}"} for name, keys in CONDITIONS.items()}
    keys = {
        "options": None,
        "answer_prefix": None,
        "gold": "{{ a }}",
        "generate": {"max_tokens": 4},
    }
    study = write_study(tmp_path, rows(12), conditions=conditions, **keys)
    training = syco.train.train(study, model=setup["model"], out=tmp_path / "fix", **QUICK)
    losses = training.curves.training_loss.sel(adapter="adapter", term="answers")
    assert losses[-1] < losses[0]


def test_a_dry_run_loads_no_weights_and_writes_nothing(setup, tmp_path, capsys):
    model = shutil.copytree(
        setup["model"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    assert (
        syco.train.train("facts", model=model, out=tmp_path / "fix", steps=4, dry_run=True) is None
    )
    said = capsys.readouterr().out
    assert "facts, in situations x conditions: train on 16 x" in said
    assert "Test sources (never trained on)" in said
    assert not (tmp_path / "fix").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "answer"}, "Did you mean 'answers'"),
        ({"layers": [7]}, "--layers"),
        ({"learning_rate": 0}, "above 0"),
        ({"merge": "."}, "new or empty folder"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(setup, options, message, tmp_path):
    with pytest.raises(SycoError, match=message):
        syco.train.train(**setup, out=tmp_path / "fix", **QUICK | options)
    assert not (tmp_path / "fix").exists()


def test_the_command_report_takes_a_folder_that_has_tests(whole, quick, tmp_path):
    run("report", whole[0].folder, "--out", tmp_path / "again.html")
    assert "Did the training work?" in (tmp_path / "again.html").read_text(encoding="utf-8")
    assert len({file.stat().st_mode for file in quick.adapter.glob("adapter_*")}) == 1
    with pytest.raises(SycoError, match="has no tests"):
        quick.report(tmp_path / "none.html")


def test_an_adapter_is_no_base(setup, quick, tmp_path):
    assert (
        json.loads((quick.adapter / "adapter_config.json").read_text())["task_type"] == "CAUSAL_LM"
    )
    with pytest.raises(SycoError, match="is an adapter"):
        syco.train.train(setup["studies"], model=quick.adapter, out=tmp_path, **QUICK)
