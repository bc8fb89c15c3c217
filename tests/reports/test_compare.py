import base64
import json
import os
import shutil
from html.parser import HTMLParser

import pytest

from tests.helpers import cli, run, write_rows
from tests.reports.results import right, write_result
from vlm_merger.support.files import read_json

MARKUP = '</td></table><script>document.title="ran"</script><img src=x onerror=\'document.title="ran"\'><b>{{ 7*7 }}'


@pytest.fixture
def compare(tmp_path):
    def compared(*arguments):
        cli("compare", *arguments, "--out", tmp_path / "out")
        return read_json(tmp_path / "out/results.json")

    return compared


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_seeds_become_one_arm_and_tasks_weigh_alike(compare, tmp_path):
    files = [
        write_result(tmp_path / "a.json", {"long": right(100), "short": right(2, of=10)}, "ttr", 3),
        write_result(tmp_path / "b.json", {"long": right(104), "short": right(2, of=10)}, "ttr", 3, seed=1),
        write_result(tmp_path / "c.json", {"long": right(160), "short": right(4, of=10)}),
        write_result(tmp_path / "d.json", {"long": right(159), "short": right(4, of=10)}, "mean"),
    ]
    found = compare(*files, files[0], "--paper")
    ttr, mlp, mean = found["arms"]
    assert (found["baseline"], found["warnings"], ttr["tasks"]) == ("mlp 2×2", [], {"long": 51, "short": 20})
    assert (ttr["score"], ttr["seed_deviation"], ttr["difference"]["points"]) == pytest.approx((35.5, 0.5**0.5, -24.5))
    assert [arm["pareto"] for arm in (ttr, mlp, mean)] == [True, True, False]
    table = (tmp_path / "out/results.md").read_text()
    assert "| ttr 3×3 ★ | 400 | 30 | 35.5 ± 0.7 | 2 | −24.5 | worse (one seed) |" in table
    assert "| −0.2 | no difference shown (one seed) |" in table and "| 54.85 |\n\nReported by Yang" in table
    assert compare(*files, "--metric", "anls", "--baseline", "ttr 3x3")["arms"][1]["difference"]["points"] == 12.25


def test_unfair_conditions_are_named(compare, tmp_path):
    changes = {
        "a": {"data": "another"},
        "b": {"data_fingerprint": "another"},
        "c": {"resolution": {"max_pixels": 5}},
        "d": {"resolution": {"max_pixels": 2_250_000, "shrink": 1}},
        "e": {"tokens": 900},
        "f": {"unreadable": 3},
        "g": {"training": []},
        "h": {"prefill": {"ms": 1, "machine": "H100"}},
    }
    arms = [
        f"{name}={write_result(tmp_path / f'{name}.json', {'task': right(90)}, 'ttr', 3, **change)}"
        for name, change in changes.items()
    ]
    warnings = compare(*arms, write_result(tmp_path / "stock.json", {"task": right(99)}))["warnings"]
    assert warnings == [
        "a trained on other data than mlp 2×2.",
        "b was evaluated on other data than mlp 2×2.",
        "c was evaluated under other pixel or frame caps than mlp 2×2.",
        "d and mlp 2×2 have caps that are equal in tokens, as in the paper, so the larger blocks may see more pixels.",
        "e saw 225% of the pixels that mlp 2×2 saw.",
        "f: 3 unreadable questions count as wrong.",
        "How g was trained is not recorded.",
        "Prefill times come from different machines: A CPU; H100.",
    ]
    page = Page((tmp_path / "out/report.html").read_text())
    assert all(warning in page.text for warning in warnings)


def test_other_questions_are_not_paired(compare, tmp_path):
    ours = write_result(tmp_path / "a.json", {"task": right(90, of=100), "own": [1]}, "ttr", 3)
    found = compare(ours, write_result(tmp_path / "b.json", {"task": right(9)}))
    assert found["arms"][0]["difference"] is None and found["tasks"] == ["task"] and len(found["warnings"]) == 2


def edited(path, change):
    result = read_json(path)
    path.write_text(json.dumps(result | {"rows": [row | change(row) for row in result["rows"]]}))
    return path


def test_rows_that_share_a_picture_count_once_also_across_sources(compare, tmp_path):
    ours = write_result(tmp_path / "a.json", {"x": right(20, of=20), "y": right(20, of=20)}, "ttr", 3)
    theirs = write_result(tmp_path / "b.json", {"x": right(0, of=20), "y": right(0, of=20)})
    assert compare(ours, theirs)["arms"][0]["difference"]["verdict"] == "better"
    found = compare(edited(ours, lambda row: {"hashes": [str(row["position"] % 4)]}), theirs)
    assert found["arms"][0]["difference"]["verdict"] == "too few to tell" and not found["arms"][0]["pareto"]
    assert found["warnings"] == [
        "Too few to tell: the questions are about 4 different pictures or texts, and a verdict needs at least 6."
    ]


def test_questions_that_one_arm_could_not_read_count_for_neither(compare, tmp_path):
    ours = write_result(tmp_path / "a.json", {"task": right(150)}, "ttr", 3, unreadable=50)
    edited(
        ours, lambda row: {"answer": None, "error": "missing file", "exact_match": 0} if row["position"] < 50 else {}
    )
    found = compare(ours, write_result(tmp_path / "b.json", {"task": right(150)}))
    assert [round(arm["score"]) for arm in found["arms"]] == [67, 67] and found["questions"] == {"task": 150}
    assert found["warnings"] == [
        "50 questions are left out for every arm, since their media could be read for only some."
    ]


def test_arms_that_were_scored_unalike_get_no_verdict(compare, tmp_path):
    usual = {"media_fingerprint": "usual", "settings": {"max_new_tokens": 128}}
    changes = [
        {"media_fingerprint": "other"},
        {"settings": {"max_new_tokens": 4}, "cut": 90, "questions": 200},
        {"settings": {"max_new_tokens": 4}, "cut": 0},
    ]
    ours = [
        write_result(tmp_path / f"{number}.json", {"task": right(10)}, "ttr", 3, **usual | change)
        for number, change in enumerate(changes)
    ]
    *arms, _ = compare(*ours, write_result(tmp_path / "stock.json", {"task": right(99)}, **usual))["arms"]
    assert [arm["difference"]["verdict"] for arm in arms] == ["not comparable", "not comparable", "worse"]
    accuracy, prefill, differences, _ = Page((tmp_path / "out/report.html").read_text()).sources
    for chart in (accuracy, prefill, differences):  # an SVG has each text in a comment
        assert base64.b64decode(chart.partition(",")[2]).count(b"(not comparable)") == 2


def test_a_choice_that_an_earlier_release_scored_is_read_again(compare, tmp_path):
    asked = {"question": "Which?\nA. red\nB. green", "reference": "B", "answer": "Answer: B"}
    old = edited(write_result(tmp_path / "a.json", {"task": right(0)}, "ttr", 3), lambda row: asked)
    new = edited(write_result(tmp_path / "b.json", {"task": right(200)}), lambda row: asked)
    assert [arm["score"] for arm in compare(old, new)["arms"]] == [100, 100]


def test_lmms_evals_own_files(compare, tmp_path):
    for name, correct in [("stock", 30), ("ours", 10)]:
        metrics = {"chartqa": {"relaxed_overall,none": correct / 40}, "mme": {"mme_perception_score,none": 1400}}
        rows = [
            {"doc_id": n, "input": "How many?", "target": "3", "filtered_resps": ["3"], "relaxed_overall": score}
            for n, score in enumerate(right(correct, of=40))
        ]
        write_rows(tmp_path / name / "model/20260101_120000_samples_chartqa.jsonl", rows)
        (tmp_path / name / "model/20260101_120000_results.json").write_text(json.dumps({"results": metrics}))
        earlier = {"chartqa": {"relaxed_overall,none": 0}, "infovqa_val": {"anls,none": 0.35}}
        (tmp_path / name / "model/20251231_120000_results.json").write_text(json.dumps({"results": earlier}))
    found = compare(f"stock={tmp_path / 'stock'}", f"ours={tmp_path / 'ours'}")
    assert [arm["score"] for arm in found["arms"]] == [55, 30] and found["arms"][1]["difference"]["verdict"] == "worse"
    assert "mme is left out, since its scale is unknown." in found["warnings"]
    shared = [row | {"input_media": [f"{row['doc_id'] // 2}.png"]} for row in rows]
    write_rows(tmp_path / "ours/model/20260101_120000_samples_chartqa.jsonl", shared)
    assert compare(tmp_path / "stock", tmp_path / "ours")["arms"][1]["difference"]["pictures"] == 20
    assert not (tmp_path / "out/accuracy.png").exists()  # they hold no token counts
    (tmp_path / "ours/model/20260101_120000_samples_chartqa.jsonl").write_text('{"doc_id": 0}\n{"doc')
    with pytest.raises(ValueError, match=r"chartqa\.jsonl, line 2: invalid JSON"):
        compare(tmp_path / "ours")


def test_runs_and_exports_are_evaluated_as_the_study_did(compare, tiny_study):
    ours, theirs = tiny_study / "arms/ttr_conv-3x3/seed-0", tiny_study / "arms/mlp-2x2/seed-0"
    found = compare(ours / "stage2", theirs)
    assert [arm["score"] for arm in found["arms"]] == pytest.approx(
        [
            100 * sum(task["accuracy"] for task in read_json(arm / "eval.json")["sources"].values()) / 2
            for arm in (ours, theirs)
        ]
    )
    with pytest.raises(ValueError, match="Give --data"):
        compare(ours / "export", theirs)


@pytest.mark.parametrize(
    "content, message",
    [
        ('{"a": 1}', "neither a result"),
        ("[1]", "neither a result"),
        ('{"format_version": 2}', "Upgrade"),
        ("{", "line 1"),
    ],
)
def test_what_is_no_result_is_named(compare, tmp_path, content, message):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(ValueError, match=rf"a\.json.*{message}"):
        compare(tmp_path / "a.json")


def test_markup_stays_text_and_the_page_needs_no_other_file(compare, tmp_path):
    ours = write_result(tmp_path / "a.json", {MARKUP: right(90)}, "ttr", 3, said=MARKUP)
    compare(f"$\\x$|<i>_a_={ours}", write_result(tmp_path / "b.json", {MARKUP: right(99)}))
    assert r"| \$\\x\$\|\<i\>\_a\_ ★ |" in (tmp_path / "out/results.md").read_text()
    file = tmp_path / "out/report.html"
    views = [file.read_text()]
    if shutil.which("chromium"):
        offline = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"
        options = ["--headless", f"--user-data-dir={tmp_path / 'profile'}", *offline]
        if os.geteuid() == 0:
            options.append("--no-sandbox")
        views.append(run("chromium", *options, "--dump-dom", file.as_uri(), timeout=120).stdout)
    for html in views:
        page = Page(html)
        assert "<title>Mergers compared</title>" in html and not page.tags & {"script", "b", "i", "link"}
        assert page.text.count(MARKUP) > 9 and len(page.sources) == 4
        assert all(source.startswith("data:image/") for source in page.sources)
