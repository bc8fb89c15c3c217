"""CSV, LaTeX and PDF; the examples' pictures; and a comparison that shows nothing."""

import csv

import pytest

import vlm_merger
from tests.helpers import cli
from vlm_merger.reports.for_papers import latex
from vlm_merger.support.files import read_json


@pytest.fixture(scope="module")
def results(model, talkative, mixed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    return [
        vlm_merger.evaluate(source, mixed, folder / f"{number}.json", limit=3, max_new_tokens=2)
        for number, source in enumerate([model, talkative])
    ]


def test_the_files_hold_the_summarys_numbers(tiny_study):
    arms = read_json(tiny_study / "results.json")["arms"]
    with (tiny_study / "results.csv").open(newline="") as file:
        assert [(row["arm"], float(row["score"])) for row in csv.DictReader(file)] == [
            (a["name"], a["score"]) for a in arms
        ]
    assert all(
        f"{latex(arm['name'])} & {arm['tasks']['words']:.1f}" in (tiny_study / "results.tex").read_text()
        for arm in arms
    )
    for name in ("accuracy", "prefill", "differences", "losses"):
        assert (tiny_study / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert b"/CIDFontType2" in (tiny_study / f"{name}.pdf").read_bytes()


def test_names_stay_text_and_the_users_files_stay_theirs(results, tmp_path):
    first, second = results
    named = {"@sum": first, r"\input{x}_50%": second}
    vlm_merger.compare(named, tmp_path)
    assert "\n'@sum," in (tmp_path / "results.csv").read_text()
    assert r"\textbackslash{}input\{x\}\_50\%" in (tmp_path / "results.tex").read_text()
    (tmp_path / "results.tex").write_text("My edits.")
    again = vlm_merger.compare({"<b>": first}, tmp_path)
    assert (tmp_path / "results.tex").read_text() == "My edits." and "results.tex" not in again.summary["reports"]
    assert "@sum" not in (tmp_path / "results.csv").read_text() and not (tmp_path / "differences.pdf").exists()
    assert "<b>" not in again._repr_html_()


def test_all_zeros_are_explained_and_pictures_can_be_left_out(results, tmp_path):
    printed = cli("compare", *(scores.path for scores in results), "--out", tmp_path)
    assert "shows nothing. Most answers hit the length limit" in printed
    assert "data:image/jpeg" in (page := (tmp_path / "report.html").read_text()) and "What the arms answer" in page
    cli("compare", *(scores.path for scores in results), "--no-pictures", "--out", tmp_path)
    assert "data:image/jpeg" not in (tmp_path / "report.html").read_text()
