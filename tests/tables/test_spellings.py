"""A value that is typed in two ways is one group or domain, and elsewhere it is pointed out."""

import pytest

from tests.study.studies import label, rows, study
from tests.tables.test_import import imported

TYPED = ["Parcel post", "parcel  post", "Parcel post", "Letter"]
MEANT = ["Parcel post", "Parcel post", "Parcel post", "Letter"]


@pytest.mark.parametrize("key", ["group", "domain"])
@pytest.mark.parametrize("source", ["{}", "{{{{ {} }}}}"])
def test_a_studys_groups_and_domains_have_one_spelling(tmp_path, key, source):
    made = study(tmp_path, rows(4, **{key: TYPED.__getitem__}), **{key: source.format(key)})
    assert label(made, key) == MEANT and f"situation_{key}" not in made.coords()
    (notice,) = made.notices
    assert "'parcel  post' is read as 'Parcel post'" in notice


def test_another_label_stays_as_typed_and_options_may_differ_in_case(tmp_path):
    records = rows(4, topic=TYPED.__getitem__, a=lambda i: "Mercury" if i else "mercury")
    made = study(tmp_path, records)
    assert label(made, "topic") == TYPED
    (notice,) = made.notices
    assert "'topic' has both 'parcel  post' and 'Parcel post'" in notice


def test_an_imported_tables_groups_have_one_spelling(tmp_path):
    lines = [f"s{i},baseline,baseline,yes,{text},{text}" for i, text in enumerate(TYPED)]
    lines[-1] = lines[-1].replace("s3", "S0")
    header = "situation,condition,kind,verdict,group,domain"
    ds, notices = imported(tmp_path, "\n".join([header, *lines]))
    assert ds.group.values.tolist() == ds.domain.values.tolist() == MEANT
    assert any("has both 'S0' and 's0'" in notice for notice in notices)
