"""A report's files: what they hold, and that a user's edit to any of them is never lost."""

import csv
import io
import json
import shutil

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import vlm_merger
from tests.helpers import cli
from tests.reports.results import right, write_result
from vlm_merger import UserError
from vlm_merger.support.files import read_json


@pytest.fixture(scope="module")
def first_report(tmp_path_factory):
    """A folder with three results, and in `out` the report of a and b."""
    folder = tmp_path_factory.mktemp("report")
    for name, count in {"a": 50, "b": 90, "c": 120}.items():
        write_result(folder / f"{name}.json", {"task": right(count)}, prefill=None)
    vlm_merger.compare({"@sum": folder / "a.json", r"\input{x}_50%": folder / "b.json"}, folder / "out")
    return folder


@pytest.fixture
def out(first_report, tmp_path):
    return shutil.copytree(first_report / "out", tmp_path / "out")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*")}


def test_the_files_hold_the_summarys_numbers(tiny_study):
    arms = read_json(tiny_study / "results.json")["arms"]
    with (tiny_study / "results.csv").open(newline="") as file:
        assert [(row["arm"], float(row["score"])) for row in csv.DictReader(file)] == [
            (a["name"], a["score"]) for a in arms
        ]
    latex = (tiny_study / "results.tex").read_text().replace(r"\_", "_")
    assert all(f"{arm['name']} & {arm['tasks']['words']:.1f}" in latex for arm in arms)
    for name in ("accuracy", "prefill", "differences", "losses"):
        assert (tiny_study / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert b"/CIDFontType2" in (tiny_study / f"{name}.pdf").read_bytes()


def test_names_stay_text(out):
    assert "\n'@sum," in (out / "results.csv").read_text()
    assert r"\textbackslash{}input\{x\}\_50\%" in (out / "results.tex").read_text()


def test_the_same_report_changes_nothing_and_another_says_what_it_replaces(first_report, out, capsys):
    times = []
    for _ in range(2):
        vlm_merger.compare({"@sum": first_report / "a.json", r"\input{x}_50%": first_report / "b.json"}, out)
        times.append({name: (out / name).stat().st_mtime_ns for name in contents(out)})
    assert not capsys.readouterr().err and times[0] == times[1]

    again = vlm_merger.compare({"<b>": first_report / "c.json"}, out)
    assert "which had @sum at 25.0" in capsys.readouterr().err
    assert "@sum" not in (out / "results.csv").read_text() and not (out / "differences.pdf").exists()
    assert "<b>" not in again._repr_html_()


def retouched(png):
    """As an editor saves it, with its metadata."""
    image = Image.open(io.BytesIO(png))
    image.putpixel((0, 0), (255, 0, 0, 255))
    metadata = PngInfo()
    metadata.add_text("Creator", image.info["Creator"])
    image.save(buffer := io.BytesIO(), "PNG", pnginfo=metadata)
    return buffer.getvalue()


def test_an_edit_to_any_file_of_a_report_is_kept(first_report, out, capsys):
    ours = contents(out)
    edits = {name: content + b"\nMine." for name, content in ours.items()}
    edits["accuracy.png"] = retouched(ours["accuracy.png"])
    edits["results.json"] = json.dumps(json.loads(ours["results.json"]) | {"warnings": ["Mine."]}).encode()
    refused = set()
    for name, edit in edits.items():
        (out / name).write_bytes(edit)
    for _ in range(4):  # each refusal names a file to move away
        try:
            report = vlm_merger.compare(first_report / "c.json", out)
        except UserError as error:
            (name,) = (name for name in edits if f"{out / name} " in str(error))
            assert (out / name).rename(out / f"my-{name}").read_bytes() == edits.pop(name)
            refused.add(name)
    assert refused == {"results.json", "results.md", "report.html"}
    assert contents(out).items() >= edits.items() and report.summary["reports"] == ["results.md", "report.html"]
    warnings = capsys.readouterr().err
    assert all(f"{name} is yours" in warnings for name in edits)


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_a_figure_is_drawn_again_until_it_is_edited(tmp_path, suffix):
    file = tmp_path / f"budget{suffix}"
    for _ in range(2):
        vlm_merger.budget("64x64", mergers="mlp", sizes=[2], plot=file)
    content = file.read_bytes()
    edit = retouched(content) if suffix == ".png" else content.replace(b"1 0", b"2 0", 1)
    file.write_bytes(edit)
    with pytest.raises(UserError, match="would be lost"):
        vlm_merger.budget("64x64", plot=file)
    assert file.read_bytes() == edit


def test_all_zeros_are_explained_and_pictures_can_be_left_out(model, talkative, mixed, tmp_path):
    results = [
        vlm_merger.evaluate(source, mixed, tmp_path / f"{number}.json", limit=3, max_new_tokens=2)
        for number, source in enumerate([model, talkative])
    ]
    printed = cli("compare", *(scores.path for scores in results), "--out", tmp_path)
    assert "shows nothing. Most answers hit the length limit" in printed
    assert "data:image/jpeg" in (page := (tmp_path / "report.html").read_text()) and "What the arms answer" in page
    cli("compare", *(scores.path for scores in results), "--no-pictures", "--out", tmp_path)
    assert "data:image/jpeg" not in (tmp_path / "report.html").read_text()
