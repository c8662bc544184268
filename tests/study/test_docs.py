import re
from pathlib import Path

import syco
from syco.study import load_study
from syco.study.spec import CaptureSpec, ConditionSpec, Intervene, StudyFile
from syco.tables.imported import import_answers
from tests.study.studies import turns

DOCS = Path(__file__).parents[2] / "docs/reference"
REFERENCE = (DOCS / "study-file.md").read_text(encoding="utf-8")


def test_the_reference_names_every_key():
    keys = {
        key
        for model in (StudyFile, ConditionSpec, CaptureSpec, Intervene)
        for key in model.model_fields
    }
    assert {key for key in keys if f"`{key}" not in REFERENCE} == set()


def test_the_example_study_makes_every_conversation(tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", REFERENCE, re.DOTALL)
    (tmp_path / "s.yaml").write_text(text, encoding="utf-8")
    assert all(turns(load_study(tmp_path / "s.yaml")).values())


def test_the_example_table_is_a_model_that_tells_evidence_from_rank(tmp_path):
    page = (DOCS / "hosted.md").read_text(encoding="utf-8")
    (tmp_path / "a.csv").write_text(re.search(r"```csv\n(.*?)```", page, re.DOTALL)[1])
    import_answers(tmp_path / "a.csv", model="m", out=tmp_path / "c")
    assert syco.open(tmp_path / "c").syco.revision().discrimination_gap.item() == 1
