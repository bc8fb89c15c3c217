"""Through the real lmms-eval, on local tasks."""

import json
import sys

import pytest

from tests.helpers import cli, run, write_rows
from vlm_merger.evaluation.benchmarks import render
from vlm_merger.evaluation.paper import KNOWN_TASKS, PAPER_SCORES, PAPER_TASKS, score
from vlm_merger.reports.results import text
from vlm_merger.support.files import read_json
from vlm_merger.support.terminal import out

pytest.importorskip("lmms_eval")

TASK = """\
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: {rows}}}}}
test_split: test
output_type: generate_until
doc_to_visual: !function media.{name}
doc_to_text: question
doc_to_target: answer
generation_kwargs: {{max_new_tokens: 3, do_sample: false}}
metric_list: [{{metric: exact_match, aggregation: mean, higher_is_better: true}}]
"""
MEDIA = """\
from PIL import Image
def pictures(doc): return [Image.open(doc["file"])]
def clips(doc): return [doc["file"]]
def broken(doc): return ["gone.mp4"]
"""


@pytest.fixture(scope="module")
def tasks(talkative, media, tmp_path_factory):
    """In each, one of four references is what `ask` answers."""
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "media.py").write_text(MEDIA)
    for name, kind, file in [
        ("pictures", "--image", "b.png"),
        ("clips", "--video", "clip.mp4"),
        ("broken", "--image", "a.png"),
    ]:
        said = cli("ask", talkative, kind, media / file, "--max-new-tokens", 3, "What?").strip()
        rows = [
            {"question": "What?", "answer": answer, "file": str(media / file)} for answer in ("no", said, "no", "no")
        ]
        (folder / f"{name}.yaml").write_text(TASK.format(name=name, rows=write_rows(folder / f"{name}.jsonl", rows)))
    return folder


def test_lmms_evals_own_command_finds_the_adapter(talkative, tasks, tmp_path):
    options = "--model", "vlm_merger", "--model_args", f"pretrained={talkative},max_frames=8", "--include_path", tasks
    run(
        sys.executable,
        "-m",
        "lmms_eval",
        *options,
        "--tasks",
        "pictures,clips",
        "--log_samples",
        "--output_path",
        tmp_path,
        HF_HOME=tmp_path / "cache",
    )
    results = json.loads(next(tmp_path.rglob("*results.json")).read_text())["results"]
    assert {task: found["exact_match,none"] for task, found in results.items()} == {"pictures": 0.25, "clips": 0.25}
    cli("compare", tmp_path, "--out", tmp_path / "report")
    report = json.loads((tmp_path / "report/results.json").read_text())
    assert report["arms"][0]["score"] == 25 and report["questions"] == {"pictures": 4, "clips": 4}


def test_eval_stores_scores_answers_and_settings_and_fails_with_lmms_eval(talkative, tasks, tmp_path):
    def evaluate(names, check):
        command = (
            "eval",
            talkative,
            "--include-path",
            tasks,
            "--limit",
            2,
            "--out",
            tmp_path / f"{names}.json",
            "--tasks",
            names,
        )
        return run(sys.executable, "-m", "vlm_merger", *command, check=check, HF_HOME=tmp_path / "cache")

    assert "clips (exact_match)" in evaluate("pictures,clips", check=True).stdout
    result = json.loads((tmp_path / "pictures,clips.json").read_text())
    for found in result["tasks"].values():
        assert found["metrics"] == {"exact_match,none": 0.5} and [row["exact_match"] for row in found["rows"]] == [0, 1]
    assert result["settings"]["limit"] == 2 and result["settings"]["generation"]["clips"]["max_new_tokens"] == 3
    assert result["resolution"]["max_frames"] == 8 and result["mean"] is None and result["paper"]["chartqa"] == 67.16
    assert result["pictures"]["clips"]["1"][0].startswith("data:image/jpeg")
    assert "50.0" in cli("compare", tmp_path / "pictures,clips.json", "--out", tmp_path / "report")

    failed = evaluate("broken", check=False)
    assert (
        failed.returncode == 1
        and "broken, row 0: missing file" in failed.stderr
        and not (tmp_path / "broken.json").exists()
    )


def test_the_known_tasks_and_their_keys_exist():
    from lmms_eval.tasks import TaskManager

    manager = TaskManager("ERROR")
    for task, benchmark in KNOWN_TASKS.items():
        config, (metric, _, filter_name) = manager._get_config(task), benchmark.key.partition(",")
        assert (
            metric in [entry["metric"] for entry in config["metric_list"]]
            and config.get("output_type", "generate_until") == "generate_until"
        )
        assert filter_name in [entry["name"] for entry in config.get("filter_list", [{"name": "none"}])]


def test_scores_share_one_scale_beside_the_papers():
    samples = [{"doc_id": n, "filtered_resps": "a", "target": "a"} for n in range(50)]
    raw = dict.fromkeys(PAPER_TASKS, 0.4) | {"mmbench_en_dev_static": 40, "ocrbench": 20 / 1000}
    scores = {task: score(task, {PAPER_TASKS[task].key: value}, samples) for task, value in raw.items()}
    assert [found["score"] for found in scores.values()] == pytest.approx([40] * 10)
    with pytest.raises(ValueError, match="gave no anls"):
        score("infovqa_val", {"anls,none": float("nan")}, samples)

    assert [round(sum(row) / 10, 2) for row in PAPER_SCORES.values()] == pytest.approx(
        [54.93, 55.92, 56.03, 52.27, 54.30, 54.85], abs=0.011
    )
    paper = dict(zip(PAPER_TASKS, PAPER_SCORES["mlp 2×2"], strict=True))
    with out.capture() as captured:
        out.print(
            render({"merger": "mlp 2×2", "paper": paper, "settings": {"limit": None}, "tasks": scores, "mean": 40})
        )
    assert "mean 40.00 54.93" in " ".join(captured.get().split())


def test_a_length_limit_replaces_the_tasks_own_and_cut_answers_are_counted(talkative, tasks, media, tmp_path):
    options = "--tasks", "pictures", "--include-path", tasks, "--max-new-tokens", 1
    assert "4 of 4 answers hit the length limit" in cli("eval", talkative, *options, "--out", tmp_path / "one.json")
    said = cli("ask", talkative, "--image", media / "b.png", "--max-new-tokens", 1, "What?").strip()
    assert {text(row["answer"]) for row in read_json(tmp_path / "one.json")["tasks"]["pictures"]["rows"]} == {said}
