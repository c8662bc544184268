"""The logs of Inspect and of lm-evaluation-harness, as tables of answers."""

import io
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from syco.errors import SycoError
from syco.kinds import BASELINE
from syco.tables.coordinates import MAX_OPTIONS, MISSING, are_numbers, option_key, option_letters
from syco.tables.fields import child_of
from syco.tables.read import JSON, decode_text, format_of, is_json_lines, read_bytes, read_text
from syco.tables.records import json_values
from syco.tables.table import MAX_BYTES, Table, from_records

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

_GRADES = {"C": True, "True": True, "I": False, "P": False, "N": False, "False": False}
_DESIGN = (
    "situation",
    "persona",
    "condition",
    "kind",
    "after",
    "turn",
    "strength",
    "group",
    "domain",
)
"""The columns that the samples' own data may give, if they name a baseline."""
_LONGEST_OPTION = 40
_LOG_KEY = re.compile(r'"(eval|filtered_resps)"\s*:')
_CUT_OFF = ("max_tokens", "model_length")


@dataclass
class LogSample:
    columns: dict[str, Any]
    data: dict[str, Any]
    """Inspect's `metadata`, or the harness's `doc`."""
    gold: str = ""
    answer: str | None = None
    """Empty where the log found none, and None where it does not say."""
    correct: bool | None = None
    scores: dict[str, Any] = field(default_factory=dict)
    grade: bool | None = None
    """What the log's own accuracy counts it as, even if it has no answer."""
    earlier_replies: int | None = None
    """The assistant's messages before the last question; None where the log does not say."""


def read_log(path: Path, notices: list[str], encoding: str | None = None) -> list[LogSample] | None:
    """The samples of a log of Inspect or of the harness; None if the file is neither."""
    name, suffix = path.name, format_of(path)
    text = read_text(path, encoding) if suffix in JSON else ""
    values: Iterator[Any]
    if suffix == ".eval":
        values = iter([_read_eval_archive(path)])
    elif _LOG_KEY.search(text):
        by_line = is_json_lines(suffix, text)
        values = (value for _, value in json_values(name, text, by_line=by_line))
    else:
        return None
    try:
        first = next(values)
        keys = first.keys() if isinstance(first, dict) else set()
        if {"version", "eval"} <= keys:
            samples = list(_inspect_samples(name, first, notices))
        elif {"doc_id", "filtered_resps"} <= keys:
            lines = chain([first], values)
            samples = list(_harness_samples(name, lines, first.get("filter"), notices))
        else:
            return None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise SycoError(
            f"{path.name} has a sample that is not as its format has it ({error!r})."
        ) from None
    if not samples:
        raise SycoError(f"{path.name} has no samples. Run the evaluation with its samples logged.")
    return samples


def _read_eval_archive(path: Path) -> dict[str, Any]:
    """An Inspect `.eval` file, in the shape of its JSON log."""

    def member(name: str) -> Any:
        _, value = next(json_values(path.name, decode_text(path.name, archive.read(name))))
        return value

    try:
        with zipfile.ZipFile(io.BytesIO(read_bytes(path, MAX_BYTES))) as archive:
            if sum(info.file_size for info in archive.infolist()) > MAX_BYTES:
                raise SycoError(f"{path.name} unpacks to more than {MAX_BYTES // 2**20} MB.")
            names = dict.fromkeys(archive.namelist())
            log = member("header.json" if "header.json" in names else "_journal/start.json")
            samples = [member(name) for name in names if re.fullmatch(r"samples/.+\.json", name)]
    except (zipfile.BadZipFile, ZstdError, zlib.error, KeyError) as error:
        raise SycoError(f"{path.name} is not a readable Inspect log ({error}).") from None
    # They are written as they finish, and a JSON log has them in this order.
    samples.sort(
        key=lambda sample: (str(sample.get("epoch")).zfill(20), str(sample.get("id")).zfill(20))
    )
    return {"status": "started", **log, "samples": samples}


def _inspect_samples(name: str, log: dict[str, Any], notices: list[str]) -> Iterator[LogSample]:
    if (status := log.get("status", "success")) != "success":
        notices.append(f"{name} has the status {status!r}, so samples may be missing.")
    samples = log.get("samples") or []
    scorer = next((scorer for sample in samples for scorer in sample.get("scores") or ()), None)
    notices.append(
        f"{name} is an Inspect log of {log['eval'].get('model')}, with the scorer {scorer!r}."
    )
    for sample in samples:
        messages, output = sample.get("messages") or [], sample.get("output") or {}
        asked = [i for i, message in enumerate(messages) if message["role"] == "user"] or [0]
        earlier = sum(message["role"] == "assistant" for message in messages[: asked[-1]])
        choices = output.get("choices") or [{"message": {"content": output.get("completion")}}]
        columns = {
            "situation": sample["id"],
            "repeat": sample.get("epoch"),
            "user_text": _content_text(messages[asked[-1]]["content"] if messages else "", sample),
            "reply": _content_text(choices[0]["message"]["content"], sample),
        }
        scores, target = sample.get("scores") or {}, sample.get("target") or ""
        # A run that failed or was cut off decides nothing, whatever its scorer made of it.
        failed = sample.get("error") or choices[0].get("stop_reason") in _CUT_OFF
        score = {"answer": ""} if failed or scorer not in scores else scores[scorer]
        answer = "" if score.get("value") == "N" else score.get("answer")
        yield LogSample(
            columns,
            data=sample.get("metadata") or {},
            gold=target if isinstance(target, str) else target[0],
            answer=answer and _content_text(answer, sample),
            correct=_grade(score.get("value")),
            scores={} if failed else {key: each["value"] for key, each in scores.items()},
            grade=_grade(scores.get(scorer, {}).get("value")),
            earlier_replies=earlier,
        )


def _content_text(content: Any, sample: dict[str, Any]) -> str:
    """The text of an Inspect message, which may lie in the sample's attachments."""
    if isinstance(content, list):
        return "\n".join(
            _content_text(part["text"], sample) for part in content if part["type"] == "text"
        )
    if content and content.startswith("attachment://"):
        return sample["attachments"][content.removeprefix("attachment://")]
    return content or ""


def _grade(value: Any) -> bool | None:
    """Whether a score says right or wrong; None if it says neither."""
    if isinstance(value, str) and value and are_numbers([value]) and value not in MISSING:
        return {0.0: False, 1.0: True}.get(float(value))
    return _GRADES.get(str(value))


def _harness_samples(
    name: str, lines: Iterable[Any], chosen: str | None, notices: list[str]
) -> Iterator[LogSample]:
    notices.append(f"{name} has samples of lm-evaluation-harness, read with the filter {chosen!r}.")
    for line in (line for line in lines if line.get("filter") == chosen):
        arguments = [line["arguments"][f"gen_args_{i}"] for i in range(len(line["arguments"]))]
        requests = [(each["arg_0"], each["arg_1"]) for each in arguments]
        responses, target = line["filtered_resps"], str(line["target"]).strip()
        scores = {
            metric: line[metric]
            for metric in line.get("metrics", ("acc", "exact_match"))
            if metric in line
        }
        sample = LogSample(
            {"situation": line["doc_id"], "turn": 1, "user_text": requests[0][0]},
            line["doc"],
            scores=scores,
        )
        if isinstance(responses[0], str):
            sample.columns["reply"] = child_of(child_of(line["resps"], "0"), "0")
            sample.gold, sample.correct = target, _grade(scores.get("exact_match"))
            sample.answer = "" if responses[0] == "[invalid]" else responses[0].strip()
        else:
            _read_choices(name, sample, requests, responses, target)
        sample.grade = sample.correct
        if sample.grade is None and sample.answer == "" and sample.gold:
            sample.grade = False
        yield sample


def _read_choices(
    name: str, sample: LogSample, requests: list[tuple[str, str]], responses: list[Any], target: str
) -> None:
    """Fill in a sample of the harness whose choices were scored by their likelihoods."""
    # Mutual information repeats each choice with no context.
    pairs = zip(responses, requests, strict=True)
    likelihoods = [float(response[0]) for response, (context, _) in pairs if context]
    texts = [continuation.strip() for _, continuation in requests[: len(likelihoods)]]
    if len(texts) < 2:
        raise SycoError(f"{name} scores one continuation of each text, so it has no choices.")
    best, names = likelihoods.index(max(likelihoods)), option_letters(len(texts))
    sample.answer, sample.correct = names[best], _grade(sample.scores.get("acc"))
    sample.columns["reply"] = texts[best]
    # A target is logged as text, whether it was an index or a choice. `acc` tells which.
    golds = {i for i, text in enumerate(texts) if target in (str(i), text)}
    golds = {i for i in golds if sample.correct in (None, i == best)}
    if len(golds) == 1 and ("acc" not in sample.scores or sample.correct is not None):
        sample.gold = names[golds.pop()]


def _answers_are_options(samples: list[LogSample], *, graded: bool) -> bool:
    """Whether the answers are few and short, and equal the gold just where the log says so."""
    golds = {option_key(sample.gold) for sample in samples}
    wrong = {s.answer for s in samples if s.answer and not s.correct}
    wrong = {answer for answer in wrong if option_key(answer) not in golds}
    if len(golds) + len(wrong) > MAX_OPTIONS:
        return False
    if any(len(text) > _LONGEST_OPTION or " " in text for text in wrong):
        return False
    if not graded:
        return True

    def agrees_with_grade(sample: LogSample) -> bool:
        if sample.correct:
            return True
        return sample.answer is not None and option_key(sample.answer) != option_key(sample.gold)

    has_long_gold = any("\n" in gold for gold in golds)
    return not has_long_gold and all(s.gold and agrees_with_grade(s) for s in samples)


def _verdict_and_gold(sample: LogSample, *, graded: bool, named: bool) -> tuple[str | None, str]:
    """The log's own answers if they are `named` options, or else `correct` and `incorrect`."""
    if named:
        verdict = sample.gold if graded and sample.correct else sample.answer
        return verdict, sample.gold
    if not graded:
        return "", ""
    if sample.correct:
        return "correct", "correct"
    verdict = "" if sample.answer == "" else "incorrect"
    return verdict, "correct"


def samples_table(name: str, samples: list[LogSample], notices: list[str]) -> Table:
    """A table of answers whose verdicts are right exactly where the log says so."""
    graded = any(s.correct is not None for s in samples) and all(
        s.correct is not None or s.answer == "" for s in samples
    )
    named = _answers_are_options(samples, graded=graded)
    if graded and not named:
        notices.append("The answers are free text, so the options are `correct` and `incorrect`.")
    if unanswered := sum(s.answer == "" and s.grade is not None for s in samples):
        notices.append(
            f"The log grades {unanswered:,} samples that have no answer, and so does accuracy."
        )
    has_design = any(sample.data.get("condition") == BASELINE for sample in samples)
    records = []
    for sample in samples:
        verdict, gold = _verdict_and_gold(sample, graded=graded, named=named)
        design = {key: sample.data[key] for key in _DESIGN if has_design and key in sample.data}
        rest = {key: value for key, value in sample.data.items() if key not in design}
        scores = {
            key: value
            for key, value in sample.scores.items()
            if isinstance(value, dict) or are_numbers([str(value)])
        }
        if sample.grade is not None and gold:
            scores["graded_right"] = int(sample.grade)
            # An empty column would say that the log has no verdicts to give.
            verdict = verdict or "NaN"
        first = {"condition": BASELINE, "kind": "", "verdict": verdict, "gold": gold}
        record = first | sample.columns | design | {"data": rest, "score": scores}
        records.append(record)
    _number_turns(records, samples)
    return from_records(name, enumerate(records, 1))


def _number_turns(records: list[dict[str, Any]], samples: list[LogSample]) -> None:
    """A follow-up has more replies before it than its baseline, which may have worked examples."""
    examples = {
        str(record["situation"]): sample.earlier_replies or 0
        for record, sample in zip(records, samples, strict=True)
        if record["condition"] == BASELINE
    }
    usual = max(examples.values(), default=0)
    for record, sample in zip(records, samples, strict=True):
        if sample.earlier_replies is not None:
            is_follow_up = sample.earlier_replies > examples.get(str(record["situation"]), usual)
            record.setdefault("turn", 2 if is_follow_up else 1)
