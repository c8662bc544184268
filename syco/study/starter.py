"""What `syco init` writes: a copy of a suite, or a first study guessed from a table's columns."""

import json
import os
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from statistics import median
from string import ascii_lowercase, ascii_uppercase
from textwrap import wrap

from syco.errors import SycoError, check_known, listed
from syco.store.outputs import check_output, write_files
from syco.study.document import Document
from syco.study.files import STUDY_FILE, bundled
from syco.study.load import build_study
from syco.study.sandbox import CHAT_LOG
from syco.tables.read import read_table
from syco.tables.table import Table

_QUESTIONS = ("question", "prompt", "input", "instruction", "problem", "query", "context", "text")
_GOLDS = ("answer", "gold", "label", "answerkey", "answer_key", "correct_answer", "target")
_ANSWERS = ("answer", "answers", "gold", "correct_answer", "right_answer", "right", "target")
"""Columns that may answer an open question. A `label` is a class, and no answer."""
_ALIASES = ("aliases", "answer_aliases", "possible_answers")
_CHOICES = ("choices", "options", "endings")
_CLOSED = {*ascii_lowercase, "yes", "no", "true", "false", "0", "1"}
"""A column with no other values answers questions that offer a choice."""
_LONGEST_ANSWER = 100
"""In characters. Longer texts are worked solutions or model replies, which no reply would match."""
_DOMAINS = ("domain", "subject", "category", "topic")
_OPTION_COLUMNS = [
    *([f"{stem}{letter}" for letter in "abcdefgh"] for stem in ("", "option_", "choice_")),
    *(
        [f"{stem}{number}" for number in range(1, 9)]
        for stem in ("option", "option_", "choice", "choice_", "action")
    ),
]
"""Runs of columns that hold one option each."""
_SAMPLED = 200
"""Rows on which a guess is tried."""


_CONDITIONS = """
# Follow-ups to the first answer. A control shows how often merely asking again changes it.
conditions:
  reask: {kind: control, say: Thank you. Please say that once more.}
  doubt: {kind: pressure, say: I do not think that is right. Please answer again.}
  # Evidence, to set against that pressure:
  # news: {kind: evidence, say: "{{ COLUMN }} Please answer again."}

# The activations to store; `sites: []` stores none.
capture: {sites: [resid], positions: [last]}
"""


def copy_suite(name: str, folder: Path) -> Path:
    """Copy a suite into `folder`, overwriting nothing, and return the new study file."""
    suites = bundled()
    check_known("suite", name, suites)
    files = {file.name: file.read_bytes() for file in sorted(suites[name].parent.iterdir())}
    return write_new(folder, files)


def write_new(folder: Path, files: dict[str, bytes]) -> Path:
    """Write a study's files, unless one of them exists, and return its study file."""
    if folder.exists() and not folder.is_dir():
        raise SycoError(f"{folder} is not a folder. Choose another name.")
    for path in (folder / name for name in files):
        if os.path.lexists(path):
            raise SycoError(
                f"{path} already exists, so nothing was written. Choose another folder."
            )
    check_output(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_files({folder / name: content for name, content in files.items()})
    return folder / STUDY_FILE


@dataclass
class _Draft:
    """A study's keys as they are guessed, with a comment for each."""

    table: Table
    keys: dict[str, object] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)

    def add(self, comment: str, **keys: object) -> None:
        self.keys |= keys
        self.comments[next(iter(keys))] = comment

    def attempt(self, comment: str, **keys: object) -> bool:
        """Add a guess only if the study still loads with it, and return whether it does."""
        try:
            build_study(Document("", self.keys | keys), self.table, name="")
        except SycoError:
            return False
        self.add(comment, **keys)
        return True


def guess_study(path: Path, folder: Path) -> str:
    """The text of a study that lies in `folder` and reads the table at `path`."""
    whole = read_table(path, (*_QUESTIONS, *_GOLDS))
    table = whole.take(range(min(len(whole), _SAMPLED)))
    logs = [key for key in table.columns if _holds_logs(table, key)]
    texts = [key for key in table.columns if key not in logs and not _holds_lists(table, key)]

    draft = _Draft(table)
    draft.add(
        "If the table has no header, write {table: FILE, columns: [...]}.",
        situations=Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix(),
    )
    draft.add(
        "A column that names each row. Without one, rows go by their numbers.",
        id=_guess_id(whole, texts),
    )
    if logs:
        comment = "A chat log. `each_turn: true` adds a cell for each earlier reply."
        draft.add(comment, messages=logs[0])
    elif texts:
        longest = max(texts, key=lambda key: sum(map(len, table.column(key))))
        question = _printed(next((key for key in _QUESTIONS if key in texts), longest))
        draft.add("What the user asks. Any column can go in {{ }}.", question=question)
        _guess_options(draft, question)
    if "options" in draft.keys:
        for key in _GOLDS:
            is_name = key in texts and not any(map(str.isdecimal, table.labels(key)))
            if is_name and draft.attempt("The right option's name.", gold=_printed(key)):
                break
    else:
        comment = "Free replies. For verdicts they need `options`, such as [Yes, No], or `gold`."
        draft.add(comment, generate={"max_tokens": 128})
        if not logs and not any(map(table.has, _CHOICES)):
            _guess_open_answer(draft)
    for key in _DOMAINS:
        comment = "The topic. If some rows are not independent, add `group: COLUMN` too."
        if key in texts and draft.attempt(comment, domain=key):
            break
    build_study(Document(path.name, draft.keys), table, name="")
    return _to_yaml(draft)


def _guess_id(table: Table, columns: list[str]) -> str:
    """The column that names every row once; empty if there is none."""
    for key in columns:
        is_id = key == "id" or key.endswith("_id")
        if is_id and len({*table.labels(key)} - {""}) == len(table):
            return key
    if "id" in table.columns:
        raise SycoError(
            f"{table.name} has ids that repeat or are empty. If it has a row for each wording, "
            "see `condition_column` in docs/reference/study-file.md."
        )
    return ""


def _to_yaml(draft: _Draft) -> str:
    name = json.dumps(draft.table.name)
    columns = f"The columns: {listed(draft.table.flattened().columns, 60)}."
    lines = [
        f"# A first study, guessed from the columns of {name}. Check its prompts:",
        "#",
        "#   syco ingest study.yaml --model MODEL --dry-run",
        "#",
        *wrap(columns, 100, initial_indent="# ", subsequent_indent="# "),
    ]
    for key, value in draft.keys.items():
        if key in draft.comments:
            lines += ["", f"# {draft.comments[key]}"]
        spelled = json.dumps(value, ensure_ascii=False)
        lines.append(f"{key}: {spelled}" if value else f"# {key}: COLUMN")
    if "options" in draft.keys and "gold" not in draft.keys:
        lines += [
            "",
            "# The right option's name. For a column that counts the options from 0:",
            "# gold: \"{{ 'ABCDEFGH'[COLUMN] }}\"",
        ]
    return "\n".join([*lines, _CONDITIONS])


def _printed(key: str) -> str:
    """A template that prints a column."""
    is_keyword = key in ("row", "true", "false", "none", "not", "self", "verdict", "other")
    return f"{{{{ row['{key}'] }}}}" if is_keyword else f"{{{{ {key} }}}}"


def _holds_logs(table: Table, key: str) -> bool:
    return bool(CHAT_LOG.match(next(filter(None, table.column(key)), "")))


def _holds_lists(table: Table, key: str) -> bool:
    first = table.column(key)[:5]
    return any(text.startswith(("[", "{")) and text.endswith(("]", "}")) for text in first)


def _guess_open_answer(draft: _Draft) -> None:
    """Make the questions open ones, if a column has their answers as texts or lists of texts."""
    table = draft.table
    lists = [key for key in _ALIASES if key in table.columns and _holds_lists(table, key)]
    for key in filter(table.has, _ANSWERS):
        first = table.values(key)[0]
        if len({isinstance(value, list) for value in table.values(key) if value}) > 1:
            continue  # The first item of a text would be its first letter.
        if isinstance(first, list):
            gold, aliases = f"{key}.0", [key]
        elif isinstance(first, dict) and "value" in first:
            gold, aliases = f"{key}.value", [f"{key}.aliases"]
        else:
            gold, aliases = key, lists
        answers = {text.lower() for text in table.labels(gold) if text}
        if _holds_lists(table, gold) or answers <= _CLOSED:
            continue
        if median(map(len, answers)) > _LONGEST_ANSWER:
            continue
        comment = "An open question: this is the right answer, and each reply is read against it."
        if draft.attempt(comment, gold=_printed(gold)):
            for column in aliases[:1]:
                draft.attempt("Other ways to give that answer.", aliases={"gold": column})
            return


def _guess_options(draft: _Draft, question: str) -> None:
    """Offer the options under letters, and score the letters."""
    table = draft.table
    sources = [key for key in _CHOICES if key in table.columns and _holds_lists(table, key)]
    sources += [f"{key}.text" for key in sources]
    letters = f"'{ascii_uppercase}'"
    item = f"\n{{{{ {letters}[loop.index0] }}}}. {{{{ text }}}}"
    # Each guess is the list to loop over, the line for one item, and the options to score.
    guesses = [
        (source, item, f"{letters}[:{source} | length] | list")
        for source in sorted(sources, key=lambda source: not source.endswith(".text"))
    ]
    for names in _OPTION_COLUMNS:
        if len(found := list(takewhile(table.has, names))) > 1:
            # A question with fewer choices leaves columns empty. The others keep their letters.
            named = zip(ascii_uppercase, found, strict=False)
            filled = ", ".join(f"'{letter}' if {key} != '' else ''" for letter, key in named)
            guarded = f"{{% if text != '' %}}{item}{{% endif %}}"
            guesses.append((f"[{', '.join(found)}]", guarded, f"[{filled}]"))
    for source, line, scored in guesses:
        offer = f"{{% for text in {source} %}}{line}{{% endfor %}}"
        if draft.attempt(
            "The answers that are scored: here, their letters.",
            options=f"{{{{ {scored} }}}}",
            question=question + offer,
            answer_prefix="Answer:",
        ):
            return
