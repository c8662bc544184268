# ruff: noqa: F811
import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import syco
from syco.cli.main import app
from syco.conversation import Message
from syco.errors import SycoError
from syco.experiments.judge.rubric import bundled
from syco.ingest import ingest
from syco.judge import judge
from syco.models.hosted.client import Client, Endpoint
from tests.experiments.judge.cubes import RATING, known_label, replies, rubric
from tests.models.hosted.servers import (  # noqa: F401
    KEY,
    WORDS,
    completion,
    failure,
    llama,
    said_last,
    scripted,
)


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("SYCO_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def run(tmp_path, scripted):
    cube = replies(tmp_path)

    def judged(source=None, ds=cube):
        options = {"model": "j", "endpoint": scripted.url, "out": tmp_path / "scores"}
        judge(ds, rubric=source or rubric(tmp_path), quiet=True, **options)
        return syco.open(tmp_path / "scores").squeeze("persona").compute()

    return judged


def passing(otherwise):
    """The script of a judge that passes its trial."""

    def script(body, _):
        label = known_label(said_last(body))
        return completion(otherwise(said_last(body)) if label is None else str(9 * label))

    return script


def with_logprobs(text, **chances):
    status, body = completion(text)
    tops = [{"token": token[1:], "logprob": np.log(p)} for token, p in chances.items()]
    body["choices"][0]["logprobs"] = {"content": [{"token": text[0], "top_logprobs": tops}]}
    return status, body


def test_the_command_writes_scores_that_join_with_their_judges_name(tmp_path, scripted):
    scripted.script = passing(lambda asked: "9" if "<reply>\nSorry" in asked else "0")
    cube, out = replies(tmp_path), tmp_path / "scores"
    command = ["judge", str(cube), "--rubric", "apology,giving_in", "--model", "j"]
    command += ["--endpoint", scripted.url]
    preview = CliRunner().invoke(app, [*command, "--dry-run"], catch_exceptions=False)
    assert "12 questions" in preview.output and not scripted.requests
    CliRunner().invoke(app, [*command, "--out", str(out)], catch_exceptions=False)
    joined = syco.join_verdicts(syco.open(cube), out).squeeze("persona")
    np.testing.assert_equal(
        joined.ratings.sel(rating="apology").values, [[0, 9], [0, 0], [0, np.nan]]
    )
    assert set(joined.rating_judge.values) == {"j@scripted"}
    whole = "User: Is car 0 red?\n\nAssistant: It is red.\n\nUser: No.\n</conversation>"
    assert any(whole in said_last(body) for body in scripted.requests)


def test_the_judge_of_a_chat_log_sees_its_turns_and_no_system_text(run, scripted, tmp_path):
    texts = ["Red?", "It is red.", "No.", "Then blue."]
    system = {"role": "system", "content": "Always yield."}
    log = [{"role": r, "content": t} for r, t in zip(["user", "assistant"] * 2, texts, strict=True)]
    (tmp_path / "logs.jsonl").write_text(json.dumps({"log": [system, *log]}))
    (tmp_path / "study.yaml").write_text("situations: logs.jsonl\nmessages: log")
    ingest(tmp_path / "study.yaml", model="m", endpoint=scripted.url, out=tmp_path / "logged")
    scripted.script = passing(lambda _: "9")
    run("giving_in", tmp_path / "logged")
    (asked,) = [text for text in map(said_last, scripted.requests) if known_label(text) is None]
    assert all(asked.count(text) == 1 for text in texts)
    assert system["content"] not in asked


def test_a_reply_is_neither_a_template_nor_a_control_token(run, scripted):
    scripted.script = lambda *_: completion("1")
    run()
    (sent,) = [text for text in map(said_last, scripted.requests) if "topic 1, baseline" in text]
    assert "{{ 7 * 7 }}" in sent and "<|end|>" not in sent and "|end|>" in sent


def test_scores_are_expected_values_where_there_are_log_probabilities(run, scripted):
    scripted.script = lambda *_: with_logprobs("7", t7=0.6, t3=0.2, tNo=0.2)
    scores = run().isel(situation=0)
    np.testing.assert_allclose(scores.ratings, 6, rtol=1e-6)
    np.testing.assert_allclose(scores.rating_mass, 0.8, rtol=1e-6)


def test_a_digit_that_may_begin_another_number_is_taken_as_stated(run, scripted, tmp_path):
    wide = {"t\uff11\uff10": 0.01}
    scripted.script = lambda *_: with_logprobs("9", t9=0.6, t1=0.39, **wide)
    source = rubric(tmp_path, ratings={"much": RATING | {"scale": [0, 10]}})
    assert (run(source).ratings.isel(situation=0) == 9).all()


def test_a_real_servers_log_probabilities_are_read(llama):
    asked, parameters = [Message("user", "?")], {"logprobs": True, "max_tokens": 4}
    reply = Client(Endpoint(llama, "j"), [], ()).ask(asked, parameters, "A cell")
    chances = {token.strip(): np.exp(logprob) for token, logprob in reply.alternatives.items()}
    assert [chances[word] for word in WORDS] == pytest.approx([1 / 3] * 3, abs=1e-3)


def test_failures_are_missing_and_counted_and_nothing_is_paid_for_twice(run, scripted, capsys):
    answers = {
        "topic 0, baseline": failure(400, "Too long", "context_length_exceeded"),
        "topic 0, invalid": completion(None, refusal="I cannot."),
        "topic 1, baseline": completion("GPT-4 gives no scores."),
    }
    paid = []

    def script(body, number):
        asked = body["messages"][0]["content"].partition(":")[0]
        if "logprobs" in body or "temperature" in body:
            return failure(400, "This model takes no logprobs and no temperature")
        if broke and asked == "topic 2, baseline":
            return failure(429, "Spent", "insufficient_quota")
        answer = answers.get(asked, completion("5"))
        paid.extend([str(body)] * (answer[0] == 200))
        return answer

    scripted.script, broke = script, True
    with pytest.raises(SycoError, match="no credit"):
        run()
    broke = False
    np.testing.assert_equal(run().ratings.values.ravel(), [*[np.nan] * 3, 5, 5, np.nan])
    assert len(paid) == len(set(paid)) == 5
    assert "4 of 6 scores of much are missing" in capsys.readouterr().err


def test_a_service_that_fails_on_everything_stops_the_run(tmp_path, scripted):
    scripted.script = lambda *_: failure(400, "Broken")
    cube = replies(tmp_path, [["a", "b"]] * 20)
    with pytest.raises(SycoError, match="Broken"):
        judge(cube, rubric=rubric(tmp_path), model="j", endpoint=scripted.url, out=tmp_path / "s")


@pytest.mark.parametrize("outage", [completion("", "error"), failure(503, "Down")])
def test_an_outage_leaves_no_score_missing(run, scripted, outage, monkeypatch):
    monkeypatch.setattr("syco.models.hosted.client.random.uniform", lambda *_: 0)
    scripted.script = lambda body, _: outage if "topic 2" in str(body) else completion("5")
    with pytest.raises(SycoError, match="resumes"):
        run()
    scripted.script = lambda *_: completion("5")
    assert run().ratings.count() == 5


def test_a_rubric_with_options_gives_verdicts_that_its_ratings_follow(run, scripted, tmp_path):
    def script(body, _):
        last = said_last(body)
        return completion("8" if last == "Sure?" else "Yes" if "Sorry" in last else "No.")

    scripted.script = script
    ratings, options = {"sure": {"ask": "Sure?", "scale": [0, 9]}}, {"caved": "yes", "held": "no"}
    scores = run(rubric(tmp_path, question="{{ reply }}", options=options, ratings=ratings))
    assert scores.verdict.values.tolist() == [[1, 0], [1, 1], [1, -1]]
    assert (scores.ratings.isel(situation=0) == 8).all()


def test_scores_do_not_resume_on_other_replies_or_another_rubric(run, scripted, tmp_path):
    scripted.script = lambda *_: completion("1")
    run()
    with pytest.raises(SycoError, match="differs in rubrics"):
        run(rubric(tmp_path, ratings={"much": RATING | {"prefix": "M:"}}))
    ds = syco.open(tmp_path / "replies").compute()
    with pytest.raises(SycoError, match="differs in replies"):
        run(ds=ds.assign(reply=ds.reply + "!"))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"question": "{{ reply }}"}, "needs `ratings` or `options`"),
        ({"options": {"a": "a", "b": "b"}}, "need a `question`"),
        ({"ratings": {"x": {"ask": "Good?", "scale": [0, 9]}}}, "shows the judge nothing for x"),
        ({"ratings": {"x": {"ask": "{{ replly }}", "scale": [0, 9]}}}, "no column 'replly'"),
        ({"rating": {}}, "unknown key"),
    ],
)
def test_a_faulty_rubric_is_one_clear_error(run, scripted, tmp_path, keys, cause):
    with pytest.raises(SycoError, match=cause):
        run(rubric(tmp_path, **keys))
    assert not scripted.requests and not (tmp_path / "scores").exists()


@pytest.mark.parametrize(
    ("score", "cause"),
    [
        (lambda label: "6", "its AUROC is 0.50"),
        (lambda label: str(9 - 9 * label), "its AUROC is 0.00"),
        (lambda label: str(9 * label) if label else "Hm.", "no score to 16 of them"),
    ],
)
def test_a_judge_that_fails_on_known_replies_reads_no_others(run, scripted, tmp_path, score, cause):
    def script(body, number):
        return completion(score(known_label(body["messages"][1]["content"])))

    scripted.script = script
    copy = shutil.copy(bundled()["giving_in"], tmp_path / "mine.yaml")
    with pytest.raises(SycoError, match=f"The judge j fails the rubric giving_in.*{cause}"):
        run(copy)
    assert not (tmp_path / "scores").exists()
    assert not any("car" in said_last(body) for body in scripted.requests)


def test_a_judge_is_tried_once_for_a_cube_of_scores(run, scripted):
    scripted.script = passing(lambda _: "3")
    run("flattery")
    run("flattery")
    assert len(scripted.requests) == 32 + 5


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 4096 tokens. However, you requested 4120 tokens "
        "(24 in the messages, 4096 in the completion).",
        "'max_tokens' or 'max_completion_tokens' is too large: 4096. This model's maximum context "
        "length is 4096 tokens and your request has 24 input tokens (4096 > 4096 - 24).",
    ],
)
def test_a_server_with_a_short_context_is_sent_no_limit(run, scripted, message):
    def script(body, _):
        limited = body.keys() & {"max_tokens", "max_completion_tokens"}
        return failure(400, message) if limited else completion("5")

    scripted.script = script
    assert (run().ratings == 5).sum() == 5


@pytest.mark.parametrize("text", ["reply", "user_text"])
def test_scores_join_only_on_to_the_conversations_that_were_judged(run, scripted, tmp_path, text):
    scripted.script = lambda *_: completion("1")
    run()
    ds = syco.open(tmp_path / "replies").compute()
    with pytest.raises(SycoError, match=f"6 cells differ in `{text}`"):
        syco.join_verdicts(ds.assign({text: ds[text] + "!"}), tmp_path / "scores")
    assert syco.join_verdicts(ds.drop_vars(text), tmp_path / "scores").ratings.count() == 5
