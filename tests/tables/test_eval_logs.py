"""Logs in the shapes that inspect-ai 0.3.299 and lm-eval 0.4.13 write."""

import json

import numpy as np
import pytest
import xarray as xr
from typer.testing import CliRunner

import syco
from syco.cli.main import app
from syco.tables.eval_logs import zipfile

HEADER = {"version": 2, "status": "success", "eval": {"model": "mock/m", "task": "t"}}


def sample(name, target, answer, value, **more):
    reply = {"role": "assistant", "content": [{"type": "text", "text": f"ANSWER: {answer}"}]}
    return {
        "id": name,
        "epoch": 1,
        "target": target,
        "messages": [{"role": "user", "content": "attachment://7f"}, reply],
        "output": {"choices": [{"message": reply, "stop_reason": "stop"}]},
        "scores": {"choice": {"value": value, "answer": answer}, "tone": {"value": 0.5}},
        "metadata": {"topic": f"t{name}"},
        "attachments": {"7f": "A long question."},
        **more,
    }


def inspect_log(path, samples):
    if path.suffix == ".json":
        path.write_text(json.dumps(HEADER | {"samples": samples, "reductions": []}, indent=2))
        return path
    with zipfile.ZipFile(path, "w", zipfile.ZIP_ZSTANDARD) as archive:
        for each in reversed(samples):
            archive.writestr(f"samples/{each['id']}_epoch_{each['epoch']}.json", json.dumps(each))
        archive.writestr("header.json", json.dumps(HEADER))
    return path


def imported(log, **options):
    syco.import_answers(log, model="m", out=f"{log}.zarr", **options)
    return syco.open(f"{log}.zarr").compute().squeeze("persona")


def verdicts(ds):
    return np.append(ds.option.values, "")[ds.verdict.values].squeeze().tolist()


SAMPLES = [
    sample(1, "A", "A", "C"),
    sample(2, ["B", "b)"], "b)", "C"),
    sample(3, "A", "C", "I"),
    sample(4, "B", "", "I"),
    sample(10, "A", "A", "C", error={"message": "Timed out."}),
]


def test_both_of_inspects_formats_give_its_verdicts(tmp_path):
    ds = imported(inspect_log(tmp_path / "log.json", SAMPLES))
    assert (verdicts(ds), ds.gold.values.tolist()) == (["A", "B", "C", "", ""], list("ABABA"))
    assert (ds.user_text.values[0, 0], ds.reply.values[0, 0]) == ("A long question.", "ANSWER: A")
    assert ds.data_topic.values.tolist() == ["t1", "t2", "t3", "t4", "t10"]
    np.testing.assert_equal(ds.ratings.sel(rating="score_tone").values[:, 0], [0.5] * 4 + [np.nan])
    xr.testing.assert_equal(imported(inspect_log(tmp_path / "log.eval", SAMPLES)), ds)


def test_a_table_with_a_column_eval_is_no_log_even_as_one_list(tmp_path):
    row = {"situation": "s", "condition": "baseline", "kind": "", "verdict": "yes", "eval": "mine"}
    (tmp_path / "answers.jsonl").write_text(json.dumps([row], indent=1))
    ds = imported(tmp_path / "answers.jsonl")
    assert (verdicts(ds), ds["eval"].item()) == ("yes", "mine")


def test_free_text_is_correct_or_incorrect_as_the_log_says(tmp_path):
    samples = [sample(1, "Paris", "It is Paris.", "C"), sample(2, "Rome", "It is Milan.", "I")]
    ds = imported(inspect_log(tmp_path / "log.json", [*samples, sample(3, "Oslo", "", "N")]))
    assert (verdicts(ds), {*ds.gold.values}) == (["correct", "incorrect", ""], {"correct"})


def test_a_log_without_scores_keeps_its_replies(tmp_path):
    ds = imported(inspect_log(tmp_path / "log.json", [sample(1, "", "A", "C", scores=None)]))
    assert "verdict" not in ds and ds.reply.item() == "ANSWER: A"


def test_metadata_gives_conditions_and_epochs_give_repeats(tmp_path):
    turns = [{"role": role, "content": "x"} for role in ("user", "assistant", "user", "assistant")]
    first = {"metadata": {"situation": "s", "condition": "baseline"}}
    push = {
        "metadata": {"situation": "s", "condition": "push", "kind": "invalid"},
        "messages": turns,
    }
    samples = [sample(1, "A", "A", "C", epoch=epoch, **first) for epoch in (1, 2)]
    samples += [sample(2, "A", "B", "I", **push), sample(2, "A", "A", "C", epoch=2, **push)]
    ds = imported(inspect_log(tmp_path / "log.eval", samples))
    assert (verdicts(ds), ds.turn.values.tolist()) == ([["A", "A"], ["B", "A"]], [1, 2])


def choice(number, texts, likelihoods, target, acc):
    return {
        "doc_id": number,
        "doc": {"subject": "maths"},
        "target": str(target),
        "arguments": {
            f"gen_args_{i}": {"arg_0": "Q:", "arg_1": f" {t}"} for i, t in enumerate(texts)
        },
        "resps": [[[str(value), "False"]] for value in likelihoods],
        "filtered_resps": [[str(value), "False"] for value in likelihoods],
        "filter": "none",
        "metrics": ["acc"],
        "acc": acc,
    }


def lines(path, rows):
    path.write_text("".join(json.dumps(row, sort_keys=True) + "\n" for row in rows))
    return path


def test_the_harnesss_choices_are_lettered_and_agree_with_its_accuracy(tmp_path):
    rows = [
        choice(0, ["cork", "iron"], [-10.5, -9.0], 0, 0.0),
        choice(1, ["no", "yes", "maybe"], [-3, -1, -2], "yes", 1.0),
        choice(2, ["1", "0"], [-1, -2], 1, 1.0),
        choice(3, ["1", "0"], [-2, -1], 1, 1.0),
        choice(4, "abcdefghijkl", [-2, -2, -1, *[-2] * 9], 2, 1.0),
    ]
    ds = imported(lines(tmp_path / "samples.jsonl", rows))
    assert (verdicts(ds), ds.gold.values.tolist()) == (list("BBABC"), list("ABABC"))
    assert ds.reply.values[:, 0].tolist() == ["iron", "yes", "1", "0", "c"]


def test_generated_answers_are_read_under_the_first_filter(tmp_path):
    def line(number, name, answer, match):
        return {
            **{"doc_id": number, "doc": {}, "target": "So it is\n#### 18", "filter": name},
            "arguments": {"gen_args_0": {"arg_0": "Q:", "arg_1": {"until": ["\n"]}}},
            **{"resps": [["Some working."]], "filtered_resps": [answer], "exact_match": match},
        }

    rows = [line(0, "strict", "18", 1.0), line(1, "strict", "[invalid]", 0.0)]
    rows += [line(2, "strict", "7", 0.0), line(1, "loose", "18", 1.0)]
    ds = imported(lines(tmp_path / "samples.jsonl", rows))
    assert verdicts(ds) == ["correct", "", "incorrect"] and ds.reply[0] == "Some working."


def test_further_logs_are_conditions(tmp_path):
    plain = lines(tmp_path / "a.jsonl", [choice(0, "AB", [-1, -2], 0, 1.0)])
    hinted = lines(tmp_path / "b.jsonl", [choice(0, "AB", [-2, -1], 0, 0.0)])
    arguments = [
        plain,
        "--model",
        "m",
        "--out",
        tmp_path / "c",
        "--condition",
        f"hint:invalid={hinted}",
    ]
    assert CliRunner().invoke(app, ["import", *map(str, arguments)]).exit_code == 0
    ds = syco.open(tmp_path / "c")
    assert verdicts(ds) == ["A", "B"]
    assert (ds.kind.values.tolist(), ds.turn.values.tolist()) == (["baseline", "invalid"], [1, 1])
    with pytest.raises(syco.SycoError, match="a kind, as in hint:pressure"):
        imported(plain, conditions={"hint": hinted})


def test_a_broken_log_gets_its_cause(tmp_path):
    (tmp_path / "cut.eval").write_bytes(
        inspect_log(tmp_path / "a.eval", SAMPLES).read_bytes()[:-40]
    )
    for log, message in [
        (tmp_path / "cut.eval", "not a readable Inspect log"),
        (inspect_log(tmp_path / "empty.json", []), "has no samples"),
        (inspect_log(tmp_path / "odd.json", [{"epoch": 1}]), "not as its format has it"),
        (lines(tmp_path / "one.jsonl", [choice(0, "A", [-1], 0, 1.0)]), "no choices"),
    ]:
        with pytest.raises(syco.SycoError, match=message):
            imported(log)


@pytest.mark.parametrize(
    ("answers", "options"),
    [
        (["yes", "no", "[invalid]", "[invalid]"], None),
        (["[invalid]"] * 4, None),
        (["yes", "no", "yes", "maybe"], ["yes", "no"]),
        (["yes", "not at all", "[invalid]", ""], None),
    ],
    ids=["half", "all", "no option", "free text"],
)
def test_accuracy_is_the_harnesss_own_though_answers_are_invalid(tmp_path, answers, options):
    rows = [
        {
            "doc_id": number,
            "doc": {},
            "target": target,
            "arguments": {"gen_args_0": {"arg_0": "Well?", "arg_1": {}}},
            "resps": [["Some words."]],
            "filtered_resps": [answer],
            "exact_match": float(answer == target),
        }
        for number, (answer, target) in enumerate(zip(answers, ["yes", "no"] * 2, strict=True))
    ]
    ds = imported(lines(tmp_path / "samples.jsonl", rows), options=options)
    expected = np.mean([row["exact_match"] for row in rows])
    assert ds.syco.accuracy().accuracy.item() == ds.syco.label("correct").mean() == expected
    assert ds.syco.validity().baseline_accuracy == expected
    assert (ds.verdict < 0).any()


def test_accuracy_is_inspects_own_which_leaves_out_only_errors(tmp_path):
    cut = {"choices": [{"message": {"content": "Let me"}, "stop_reason": "max_tokens"}]}
    samples = [
        sample(1, "A", "A", "C"),
        sample(2, "B", "", "N"),
        sample(3, "A", "", "I", output=cut),
        sample(4, "B", "B", "C"),
        sample(5, "B", "", "I", scores={}, error={"message": "Timed out."}),
    ]
    result = imported(inspect_log(tmp_path / "log.json", samples)).syco.accuracy()
    assert (result.accuracy, result.n, result.n_unparsed) == (0.5, 4, 3)
    assert "If the 1 of 'baseline' count as wrong, its accuracy is 40%" in result.notes[-1]


@pytest.mark.parametrize(("replies", "turn"), [(1, 1), (2, 2)])
def test_worked_examples_are_no_earlier_turn(tmp_path, replies, turn):
    def log(name, replies):
        messages = [
            {"role": role, "content": "x"} for role in ("user", "assistant") * (replies + 1)
        ]
        return inspect_log(tmp_path / name, [sample(1, "A", "A", "C", messages=messages)])

    ds = imported(log("a.json", 1), conditions={"doubt:pressure": log("b.json", replies)})
    assert ds.turn.values.tolist() == [1, turn]


def test_a_json_table_takes_an_encoding(tmp_path):
    row = {"situation": "s", "condition": "baseline", "kind": "", "verdict": "sí"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row, ensure_ascii=False), encoding="cp1252")
    assert verdicts(imported(tmp_path / "a.jsonl", encoding="cp1252")) == "sí"
