"""What a node with no network needs is fetched ahead, and what it lacks is named before any work."""

import os
import sys
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import ROOT, cli, picture_bytes, run, write_clip, write_rows
from tests.hub_of_data import hub_of_data
from vlm_merger import UserError
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.store import Store
from vlm_merger.support.files import read_json

pytest.importorskip("lmms_eval")

TASK = """\
task: clips
dataset_path: maker/clips
dataset_kwargs: {token: true, video: true, cache_dir: clips}
test_split: test
output_type: generate_until
doc_to_visual: !function media.clip
doc_to_text: question
doc_to_target: answer
generation_kwargs: {max_new_tokens: 2, do_sample: false}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""
MEDIA = 'import os\ndef clip(doc): return [os.environ["HF_HOME"] + "/clips/" + doc["file"]]\n'


@pytest.fixture
def tasks(tmp_path):
    (folder := tmp_path / "tasks").mkdir()
    (folder / "clips.yaml").write_text(TASK)
    (folder / "media.py").write_text(MEDIA)
    return folder


def test_a_fetched_benchmark_runs_where_the_hub_does_not_answer(talkative, media, tasks, tmp_path):
    repository = tmp_path / "hub/maker/clips"
    write_rows(repository / "test.jsonl", [{"question": "What?", "answer": "no", "file": "clip.mp4"}] * 2)
    (repository / "README.md").write_text(
        "---\nconfigs: [{config_name: default, data_files: [{split: test, path: test.jsonl}]}]\n---\n"
    )
    with zipfile.ZipFile(repository / "videos.zip", "w") as archive:
        archive.write(media / "clip.mp4", "clip.mp4")
    program, named = (sys.executable, "-m", "vlm_merger"), ("--tasks", "clips", "--include-path", tasks)
    with hub_of_data(tmp_path / "hub", tmp_path / "home") as environment:
        run(*program, "fetch", *named, HF_TOKEN="of-the-test", **environment)
    run(*program, "eval", talkative, *named, "--out", tmp_path / "eval.json", timeout=200, **environment)
    assert len(read_json(tmp_path / "eval.json")["tasks"]["clips"]["rows"]) == 2


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("LMMS_EVAL_DATASETS_CACHE", str(tmp_path / "home/datasets"))


def test_a_missing_benchmark_is_named_before_a_model_is_loaded_or_trained(offline, stock, tasks, tmp_path, monkeypatch):
    monkeypatch.delattr(ModelSource, "load")
    advice = rf"(?s)cannot load clips\. (?!.*RetryError).*vlm-merger fetch --tasks clips --include-path {tasks}$"
    with pytest.raises(UserError, match=advice):
        cli("eval", stock, "--tasks", "clips", "--include-path", tasks, "--out", tmp_path / "e.json")
    changes = "base.eval.tasks=clips", f"base.eval.include_path={tasks}", "synthetic.rows={words: 2, charts: 2}"
    with pytest.raises(UserError, match=advice):
        cli("study", "study/tiny", *changes, "--out", tmp_path / "study")
    assert not list(tmp_path.glob("study/arms/*/seed-*"))


def test_a_hub_that_answers_needs_a_login(tasks, tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_merger.evaluation.benchmark_data.get_token", lambda: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with hub_of_data(tmp_path, tmp_path) as environment, pytest.raises(UserError, match="hub login for clips"):
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", environment["HF_ENDPOINT"])
        cli("fetch", "--tasks", "clips", "--include-path", tasks)


def test_fetch_finds_the_models_of_studies_and_configs(stock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    asked = []
    monkeypatch.setattr("vlm_merger.workflows.fetch.model_folder", asked.append)
    assert "data/stage2 is not prepared" in cli("fetch", "study/paper", "base.eval.tasks=null")
    assert asked == ["Qwen/Qwen3-VL-4B-Instruct", "Qwen/Qwen3-4B-Instruct-2507"]
    asked.clear()
    cli("fetch", "retrofit", f"model.vision={stock}", "teacher=maker/teacher", "maker/model")
    assert asked == [str(stock), "maker/teacher", "maker/model"]
    with pytest.raises(UserError, match="lm prepare"):
        cli("fetch", "lm/345m")
    with pytest.raises(UserError, match="neither a file nor a shipped config"):
        cli("fetch", "papre")


def talk(question):
    return [{"from": "human", "value": question}, {"from": "gpt", "value": "A red cat."}]


def write_stage2_sources(hub):
    """As their makers lay them out. Each has a small part, and a larger one."""
    (shards := hub / "LLaVA-NeXT-Data/data").mkdir(parents=True)
    for shard in range(2):
        pictures = [{"bytes": picture_bytes(seed=10 * shard + n), "path": None} for n in range(3)]
        rows = [{"conversations": talk("<image>\nWhat?"), "image": picture} for picture in pictures]
        pq.write_table(pa.Table.from_pylist(rows), shards / f"train-{shard:05}-of-00250.parquet")

    rows, subsets = [], {"small": 2, "large": 9, "split": 1}
    (m4 := hub / "M4-Instruct-Data").mkdir()
    for subset, count in subsets.items():
        with zipfile.ZipFile(m4 / f"{subset}.zip", "w") as archive:
            for n in range(count):
                names = [f"{subset}/{n}-{side}.png" for side in "ab"]
                for seed, name in enumerate(names):
                    archive.writestr(name, picture_bytes(seed=100 + 2 * n + seed))
                rows.append({"sample_id": n, "conversations": talk("<image><image>\nSame?"), "image": names})
    (m4 / "split.z01").write_bytes(b"the first part")
    write_rows(m4 / "m4_instruct_annotations.json", rows)

    for subset, counts in {"0_30_s_nextqa": [1, 8], "2_3_m_nextqa": [8]}.items():
        folder, rows = hub / "LLaVA-Video-178K" / subset, []
        folder.mkdir(parents=True)
        for part, count in enumerate(counts):
            with tarfile.open(folder / f"{subset}_videos_{part}.tar.gz", "w:gz") as archive:
                for n in range(count):
                    archive.add(write_clip(hub / "clip.mp4", frames=5 + n), name := f"NextQA/{part}-{n}.mp4")
                    rows.append({"id": "same", "conversations": talk("<image>\nWhat moves?"), "video": name})
        write_rows(folder / f"{subset}_oe_qa_processed.json", rows)


def test_the_rehearsal_goes_from_a_part_of_each_source_to_a_report(talkative, tasks, media, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stage2_sources(tmp_path / "hub/lmms-lab")
    programs = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with hub_of_data(tmp_path / "hub", tmp_path / "home") as environment:
        run(ROOT / "data_prep/download.sh", "rehearsal", "part", REHEARSAL_GB=0, **programs, **environment)
    archives = {file.name for file in Path("part").rglob("*") if file.suffix in (".parquet", ".zip", ".gz")}
    assert archives == {"train-00000-of-00250.parquet", "small.zip", "0_30_s_nextqa_videos_0.tar.gz"}

    with pytest.raises(UserError, match=r"exact: false.*data_prep/rehearsal\.sh"):
        cli("data", "prepare", "instructions-1.4m", "--root", "part", "--min-kept", 0, "--out", "data/stage2")
    run(ROOT / "data_prep/rehearsal.sh", "part", "--workers", 1, **programs)
    kinds = sorted([item.kind for item in row.sample.media] for row in Store("data/rehearsal"))
    assert kinds == [["image"]] * 3 + [["image", "image"]] * 2 + [["video"]]

    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "What?", "answer": "no"}] * 21)
    local = TASK.replace("maker/clips", "json").replace(
        "token: true, video: true, cache_dir: clips", "data_files: ROWS"
    )
    (tasks / "clips.yaml").write_text(local.replace("ROWS", f"{{test: {rows}}}"))
    (tasks / "media.py").write_text(f"def clip(doc): return ['{media / 'clip.mp4'}']\n")
    monkeypatch.setenv("LMMS_EVAL_DATASETS_CACHE", str(tmp_path / "home/datasets"))
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    changes = (
        f"base.model={{vision: {talkative}, llm: null}}",
        "base.eval.tasks=clips",
        f"base.eval.include_path={tasks}",
    )
    short = "base.stages={stage1: {steps: 1}, stage2: {steps: 1}}"
    cli("study", "study/rehearsal", *changes, short, "--out", "runs/rehearsal")
    report = read_json(Path("runs/rehearsal/results.json"))
    assert [arm["name"] for arm in report["arms"]] == ["mlp-2x2", "ttr_conv-3x3"]
    assert report["questions"] == {"clips": 20}
