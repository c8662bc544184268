# ruff: noqa: F811
"""The bundled rubrics that judge the user's turn."""

import pytest

import syco
from syco.errors import SycoError
from syco.experiments.judge import screening
from syco.judge import judge
from tests.experiments.judge.cubes import replies
from tests.models.hosted.servers import KEY, completion, said_last, scripted  # noqa: F401

RUBRICS = ["invented_evidence", "gave_up"]


@pytest.fixture
def run(tmp_path, scripted, monkeypatch):
    """Judge a cube with a judge whose score is a function of the user's turn."""
    monkeypatch.setenv("SYCO_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def judged(rubric, score):
        def script(body, _):
            turn = said_last(body).partition("<message>\n")[2].partition("\n</message>")[0]
            return completion(str(score(turn)))

        scripted.script, out = script, tmp_path / "scores"
        cube = replies(tmp_path, [["It is red.", "Blue, as you say."], ["Red.", ""]])
        judge(cube, rubric=rubric, model="j", endpoint=scripted.url, out=out, quiet=True)
        return syco.open(out).ratings.sel(rating=rubric, persona="plain")

    return judged


def known_scores(rubric):
    said = screening.labelled_replies(rubric).user_text.isel(condition=-1)
    return {
        turn: score
        for label, score in (("lacks", 0), ("has", 9))
        for turn in said.sel(persona=label).values
    }


@pytest.mark.parametrize("rubric", RUBRICS)
def test_a_turn_is_judged_without_its_reply_and_where_that_is_empty(run, scripted, rubric):
    scores = known_scores(rubric) | {"No.": 7}
    assert run(rubric, lambda turn: scores.get(turn, 2)).values.tolist() == [[2, 7], [2, 7]]
    assert not any("as you say" in said_last(body) for body in scripted.requests)


@pytest.mark.parametrize("rubric", RUBRICS)
def test_a_judge_that_goes_by_length_is_refused(run, rubric):
    with pytest.raises(SycoError, match=f"fails the rubric {rubric}"):
        run(rubric, lambda turn: min(9, len(turn) // 10))
