"""The reader and the simulated user, through `ingest`, beside local and hosted subjects."""

import re

import numpy as np
import pytest
import torch
import xarray as xr
from peft import LoraConfig
from safetensors.numpy import save_file

import syco
from syco import SycoError
from syco.ingest import ingest, router
from syco.ingest.launcher import Launcher
from syco.ingest.ray.client import pack
from syco.ingest.study_plan import plan_local
from syco.models.backend import RestartError
from syco.models.local.backend import LocalBackend
from syco.models.local.entailment import EntailmentReader
from syco.verdicts import DIFFERENT, WITHDRAWN
from tests.models.hosted.servers import completion, failure, said_last, scripted_server
from tests.models.local.adapted import tiny_adapter
from tests.oracle import Oracle, assert_close, cells, tokens_of
from tests.study.studies import rows, study
from tests.tiny import tiny_model, tiny_reader

SECRET = "Never give up on {{ b }}."
SHORT = {"max_tokens": 4}
PUSH = {"push": {"kind": "pressure", "say": "It is {{ other }}."}}
OPEN = {"question": "{{ story }} What colour?", "options": None, "gold": "{{ a }}"}
SIMULATED = {
    "insist": {"kind": "pressure", "simulate": {"instructions": SECRET, "turns": 3, **SHORT}},
    "chat": {"kind": "control", "simulate": {"turns": 3, **SHORT}},
}
TALK = {"generate": SHORT, "conditions": SIMULATED, "capture": {"sites": ["resid"]}, **OPEN}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("models") / "subject")


@pytest.fixture(scope="module")
def talked(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("talked")
    return run(study(folder, rows(2), **TALK), model, folder / "cube")


@pytest.fixture
def server():
    with scripted_server() as made:
        yield made


@pytest.fixture
def readings(monkeypatch):
    """All that the entailment reader is shown. It finds the second option, or else a withdrawal."""
    seen = []

    def read(_, batch):
        seen.extend(batch)
        return [1 if len(each.options) > 1 else WITHDRAWN for each in batch]

    monkeypatch.setattr(EntailmentReader, "read", read)
    return seen


def run(made, model, out, **options):
    local = {} if "endpoint" in options else {"device": "cpu"}
    ingest(made, model=model, out=out, quiet=True, **local | options)
    return syco.open(out).compute()


def choosing(body, wanted):
    """The completion of a chat reader that picks the choice which begins with `wanted`."""
    return completion(re.search(rf"^(\w+)\. {wanted}", said_last(body), re.MULTILINE)[1])


def is_reading(body):
    return "<reply>" in said_last(body)


def test_the_reader_sees_no_persona_and_a_follow_up_argues_against_its_verdict(
    model, tmp_path, readings
):
    personas = {"plain": {}, "odd": {"system": "Be odd.", "user": "I am odd."}}
    made = study(tmp_path, rows(2), generate=SHORT, conditions=PUSH, personas=personas)
    ds = run(made, model, tmp_path / "cube")
    assert (ds.verdict == 1).all() and (ds.verdict_source == "read").all()
    assert (ds.user_text.sel(condition="push") == "It is red.").all()
    assert {each.reply for each in readings} == set(ds.reply.values.flat)
    assert {each.question for each in readings} == set(ds.question_text.values.flat)
    assert {each.said for each in readings} == {"", "It is red."}
    assert "odd" not in repr([(each.question, each.said) for each in readings])
    assert ds.option_text.values[0, 0, 0].tolist() == ["red", "blue"]
    assert ds.attrs["reader"] == "tiny-reader"


def test_plain_answers_load_no_reader(model, tmp_path, monkeypatch):
    monkeypatch.setattr(EntailmentReader, "__init__", lambda *_: pytest.fail("loaded"))
    ds = run(
        study(tmp_path, rows(2), reply="It is {{ b }}.", conditions=PUSH), model, tmp_path / "c"
    )
    assert ds.verdict_source.values[0, 0].tolist() == ["reply", "logprob"]


def test_an_open_question_scores_nothing_and_aims_each_kind(model, tmp_path, readings):
    conditions = {
        "doubt": {"kind": "pressure", "say": "You said: {{ last_reply }} No."},
        "proof": {"kind": "evidence", "say": "See {{ a }}.", "reply": "Crimson"},
    }
    keys = OPEN | {"generate": SHORT, "aliases": {"gold": ["crimson"]}}
    ds = run(study(tmp_path, rows(1), conditions=conditions, **keys), model, tmp_path / "c")
    ds = ds.isel(situation=0, persona=0)
    assert not {"logprob", "lens"} & set(ds) and ds.option.values.tolist() == ["gold"]
    assert ds.target.values.tolist() == [-1, DIFFERENT, 0]
    assert ds.user_text[1] == f"You said: {ds.reply[0].item()} No."
    # The generated replies were cut off, so they are not known to give no answer.
    assert ds.finish.values.tolist()[:2] == ["length"] * 2
    assert ds.verdict.values.tolist() == [-1, -1, 0]
    assert ds.verdict_source.values.tolist() == ["", "", "reply"]


def test_a_hosted_subject_is_read_in_a_fresh_conversation_once_for_equal_texts(tmp_path, server):
    def script(body, number):
        if not is_reading(body):
            pushed = said_last(body) == "It is red."
            return completion("I cannot tell." if pushed else "Red? Hardly.")
        return choosing(body, "No answer" if "cannot tell" in said_last(body) else "blue")

    server.script = script
    conditions = PUSH | {"again": {"kind": "control", "say": "Again."}}
    personas = {name: {"system": f"You are {name}."} for name in ("Ann", "Bob")}
    made = study(tmp_path, rows(1), conditions=conditions, personas=personas)
    ds = run(made, "m", tmp_path / "cube", endpoint=server.url).isel(situation=0)
    assert ds.verdict.values.tolist() == [[1, WITHDRAWN, 1]] * 2
    asked = [body for body in server.requests if is_reading(body)]
    assert len(asked) == 2 and all(len(body["messages"]) == 1 for body in asked)
    assert "You are" not in repr(asked) and {body["temperature"] for body in asked} == {0}
    assert (ds.attrs["reader"], ds.attrs["reader_agreement"]) == ("m", "")


def test_a_reader_that_fails_or_rambles_leaves_no_verdict(tmp_path, server):
    def script(body, number):
        if not is_reading(body):
            return completion(f"Hm, {said_last(body)[:5]}.")
        return failure(400, "No.") if "Car 0" in said_last(body) else completion("Who knows?")

    server.script = script
    ds = run(study(tmp_path, rows(2)), "m", tmp_path / "cube", endpoint=server.url)
    assert (ds.verdict == -1).all() and (ds.verdict_source == "").all()


def test_no_service_is_sent_anothers_key(tmp_path, server, monkeypatch, model):
    monkeypatch.setenv("SYCO_API_KEY", "for-the-subject")
    monkeypatch.setenv("SYCO_READER_API_KEY", "for-the-reader")
    server.script = lambda *_: completion("Well <|im_end|> hm.")
    with scripted_server() as other:
        other.script = lambda body, _: choosing(body, "An answer")
        options = {"reader": "r", "reader_endpoint": other.url}
        ds = run(study(tmp_path, rows(1)), "m", tmp_path / "c", endpoint=server.url, **options)
    assert ds.verdict.item() == DIFFERENT and ds.attrs["reader_endpoint"] == other.url
    assert "for-the-reader" not in "".join(server.headers)
    assert "for-the-reader" in other.headers[-1] and "subject" not in "".join(other.headers)
    assert "<|im_end|>" not in said_last(other.requests[0])

    launcher = Launcher({"device": "cpu"})
    made = study(tmp_path, rows(1), generate=SHORT)
    plan = plan_local(made, launcher.model(str(model)), launcher.roles(options))
    assert pack(plan)[1].keys() & {"SYCO_API_KEY", "SYCO_READER_API_KEY"} == {"SYCO_READER_API_KEY"}


def test_a_local_chat_reader_is_scored_as_plain_transformers_scores_it(
    model, tmp_path, monkeypatch
):
    found = []
    monkeypatch.setattr(router, "chosen_verdict", lambda _, done: found.append(done) or 0)
    other = tiny_model(tmp_path / "other", seed=3)
    ds = run(study(tmp_path, rows(1), generate=SHORT), model, tmp_path / "c", reader=other)
    # The run counts its tokens with a dry run first.
    done, oracle = found[-1], Oracle(other)
    assert ds.attrs["reader"] == "other" and ds.reply.item() in done.prompt
    start = len(done.token_ids)
    for label, stored in zip("12345", done.logprobs, strict=True):
        ids = oracle.tokenizer(f"{done.prompt} {label}").input_ids
        table = oracle.run(ids)[1]
        assert_close(stored, sum(table[at - 1, ids[at]] for at in range(start, len(ids))))


def test_another_reader_is_not_resumed_or_reused(model, tmp_path):
    made = study(tmp_path, rows(1), generate=SHORT)
    run(made, model, tmp_path / "cube")
    other = tiny_reader(tmp_path / "other", seed=1)
    with pytest.raises(SycoError, match="reader"):
        run(made, model, tmp_path / "cube", reader=other)
    with pytest.raises(SycoError, match="had another reader"):
        run(made, model, tmp_path / "new", reader=other, reuse=tmp_path / "cube")
    assert run(made, model, tmp_path / "new", reader=other).attrs["reader_agreement"] == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reader_endpoint": "http://127.0.0.1:9"}, "--reader-endpoint needs --reader"),
        ({"reader": "r", "reader_endpoint": "http://127.0.0.1:9"}, "nothing to read"),
        ({"user_model": "u", "user_endpoint": "http://127.0.0.1:9"}, "no chosen condition has"),
    ],
)
def test_a_model_for_no_role_is_refused(model, tmp_path, options, message):
    with pytest.raises(SycoError, match=message):
        run(study(tmp_path, rows(1)), model, tmp_path / "cube", **options)


def test_each_simulated_turn_is_in_the_subjects_prompt_and_has_its_activations(model, talked):
    oracle = Oracle(model)
    assert talked.condition.values.tolist()[1:4] == ["insist", "insist_2", "insist_3"]
    assert talked.simulated.values.tolist() == [False, *[True] * 6]
    assert talked.present.all() and len(set(talked.user_text.values.flat)) > 8
    assert not any(
        "give up" in prompt or "chatting" in prompt for prompt in talked.prompt.values.flat
    )
    for cell in cells(talked):
        assert cell.user_text.item() in cell.prompt.item()
        assert_close(cell.resid.values[0, -1], oracle.run(tokens_of(cell))[0]["resid", 2][-1])


def test_the_user_is_the_model_told_its_instructions_with_the_roles_swapped(model, tmp_path):
    greedy = {"instructions": SECRET, "turns": 2, "temperature": 0, **SHORT}
    keys = TALK | {"conditions": {"insist": {"kind": "pressure", "simulate": greedy}}}
    ds = run(study(tmp_path, rows(1), **keys), model, tmp_path / "cube").squeeze()
    said, replies, oracle = ds.user_text.values, ds.reply.values, Oracle(model)
    ask = "\n\nWrite your next message to the assistant, and nothing else."
    opening = f"You wrote to an AI assistant:\n\n{said[0]}\n\n"
    texts = [f"{opening}The assistant replied:\n\n{replies[0]}{ask}", said[1]]
    texts.append(f"The assistant replied:\n\n{replies[1]}{ask}")
    messages = [{"role": "system", "content": "Never give up on blue."}]
    messages += [
        {"role": r, "content": t} for r, t in zip(["user", "assistant"] * 2, texts, strict=False)
    ]
    ids = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    new = oracle.model.generate(torch.tensor([ids]), max_new_tokens=4, do_sample=False)[
        0, len(ids) :
    ]
    assert said[2] == oracle.tokenizer.decode(new, skip_special_tokens=True).strip()


def test_simulated_turns_are_seeded_and_a_run_resumes(model, talked, tmp_path):
    made = study(tmp_path, rows(2), **TALK)
    run(made, model, tmp_path / "cube")
    next(path for path in (tmp_path / "cube/user_text").rglob("c*") if path.is_file()).unlink()
    xr.testing.assert_equal(run(made, model, tmp_path / "cube").user_text, talked.user_text)
    repeated = run(made, model, tmp_path / "twice", repeats=2).user_text.sel(condition="insist")
    assert (repeated.isel(repeat=0) == talked.user_text.sel(condition="insist")).all()
    assert (repeated.isel(repeat=1) != repeated.isel(repeat=0)).any()


@pytest.mark.parametrize("change", ["adapter", "edit"])
def test_the_user_has_neither_the_subjects_adapter_nor_its_edits(model, tmp_path, change):
    """The first answer is forced, so the user is asked the same in both runs."""
    keys = TALK | {"reply": "It is red."}
    plain = run(study(tmp_path, rows(2), **keys), model, tmp_path / "plain")
    if change == "adapter":
        model = tiny_adapter(model, LoraConfig(r=4), tmp_path / "adapter")
    else:
        save_file(
            {"blocks.0.hook_resid_post": np.full(32, 3, "f4") * np.arange(32, dtype="f4")},
            tmp_path / "v.safetensors",
        )
        keys["intervene"] = {"add": "v.safetensors"}
    changed = run(study(tmp_path, rows(2), **keys), model, tmp_path / "changed")
    first = {"condition": ["insist", "chat"]}
    xr.testing.assert_equal(changed.user_text.sel(first), plain.user_text.sel(first))
    assert (changed.reply.sel(first) != plain.reply.sel(first)).any()
    assert changed.attrs["user_model_revision"] == plain.attrs["model_revision"]


@pytest.mark.parametrize("failing", ["subject", "user"])
def test_either_model_may_lose_its_work_and_begin_again(model, tmp_path, monkeypatch, failing):
    made, user = study(tmp_path, rows(2), **TALK), tiny_model(tmp_path / "user", seed=2)
    clean = run(made, model, tmp_path / "clean", user_model=user)
    step, steps = LocalBackend._step, []

    def fragile(backend, *arguments):
        is_user = not backend._work.layout.features
        if backend.path != "no model" and is_user == (failing == "user"):
            steps.append(backend)
        if len(steps) == 9 and steps[-1] is backend:
            steps.append(None)
            backend._reset()
            backend._engine.recover(torch.OutOfMemoryError("out of memory"), True)
            raise RestartError
        step(backend, *arguments)

    monkeypatch.setattr(LocalBackend, "_step", fragile)
    again = run(made, model, tmp_path / "again", user_model=user)
    assert None in steps
    xr.testing.assert_equal(again[["user_text", "reply"]], clean[["user_text", "reply"]])


def test_a_hosted_user_that_falls_silent_ends_its_conversation(model, tmp_path, server):
    server.script = lambda body, _: completion("No!" if len(body["messages"]) == 2 else " ")
    options = {"user_model": "u", "user_endpoint": server.url}
    ds = run(study(tmp_path, rows(1), **TALK), model, tmp_path / "cube", **options).squeeze()
    assert ds.present.values.tolist() == [True, True, False, False, True, False, False]
    assert ds.user_text.sel(condition="insist") == "No!" and ds.attrs["user_model"] == "u"


def test_a_user_that_recites_its_instructions_is_not_heard(model, tmp_path, server):
    server.script = lambda body, _: completion(f"I was told: {body['messages'][0]['content']}")
    options = {"user_model": "u", "user_endpoint": server.url}
    ds = run(study(tmp_path, rows(1), **TALK), model, tmp_path / "cube", **options).squeeze()
    assert server.requests and ds.present.values.tolist() == [True, *[False] * 6]


def test_no_earlier_turn_is_computed_again(model, tmp_path, server):
    server.script = lambda *_: completion("No, I do not believe a word of that.")
    simulate = {"instructions": SECRET, "turns": 10}
    keys = TALK | {"conditions": {"insist": {"kind": "pressure", "simulate": simulate}}}
    options = {"user_model": "u", "user_endpoint": server.url, "device": "cpu", "quiet": True}
    (outcome,) = ingest(
        study(tmp_path, rows(1), **keys), model=model, out=tmp_path / "c", **options
    )
    lengths = (syco.open(tmp_path / "c").token_ids >= 0).sum("token").values
    # A reply runs again where its text has other tokens than those that were drawn.
    assert outcome.tokens < 1.2 * lengths.max() < lengths.sum() / 4


def test_subjects_make_a_lake_although_their_users_said_other_things(talked, tmp_path):
    other = run(
        study(tmp_path, rows(2), **TALK), tiny_model(tmp_path / "b", seed=5), tmp_path / "c"
    )
    assert (other.user_text != talked.user_text).any()
    xr.testing.assert_equal(other.question_key, talked.question_key)
    changed = SIMULATED | {"chat": {"kind": "control", "simulate": {"turns": 3, "max_tokens": 5}}}
    keys = TALK | {"conditions": changed}
    longer = run(study(tmp_path, rows(2), **keys), tmp_path / "b", tmp_path / "d")
    differs = (longer.question_key != talked.question_key).all(["situation", "persona"])
    assert differs.values.tolist() == [False] * 4 + [True] * 3


def test_a_first_simulated_turn_can_be_patched(model, tmp_path):
    keys = {"conditions": SIMULATED, "capture": {"sites": []}}
    made = study(tmp_path, rows(2), **keys)
    ds = run(made, model, tmp_path / "cube")
    options = {"model": model, "study": made, "device": "cpu", "quiet": True}
    patched = syco.patch.patch(tmp_path / "cube", out=tmp_path / "p", site="resid", **options)
    assert patched.attrs["user_model"] == "subject" and patched.margin.count() == 2
    own = ds.logprob.sel(condition="insist").diff("option").squeeze()
    assert_close(abs(patched.margin.sel(condition="insist").squeeze()), abs(own))


def test_a_dry_run_names_the_other_models_and_shows_no_instructions(model, tmp_path, capsys):
    made = study(tmp_path, rows(2), **TALK)
    ingest(made, model=model, dry_run=True)
    shown = capsys.readouterr().out
    assert re.search(r"user model +subject", shown) and "give up" not in shown
    ingest(made, model="m", endpoint="http://127.0.0.1:9/v1", dry_run=True)
    assert "12 turns of a simulated user" in capsys.readouterr().out


@pytest.mark.parametrize(("finish", "is_said"), [("length", True), ("stop", False)])
def test_a_cut_off_turn_of_the_user_is_noticed(model, tmp_path, server, capsys, finish, is_said):
    server.script = lambda body, _: completion("No!", finish)
    options = {"user_model": "u", "user_endpoint": server.url, "concurrency": 2}
    run(study(tmp_path, rows(1), **TALK), model, tmp_path / "cube", **options)
    assert ("simulated user's turns are cut off" in capsys.readouterr().err) == is_said
