import json
import os
import shutil
import threading
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.common import llava, pixels, write_zip
from tests.helpers import (
    ROOT,
    SAMPLES,
    chat,
    cli,
    encode,
    needs_samples,
    noise,
    picture_bytes,
    prepared,
    run,
    write_clip,
    write_rows,
)
from vlm_merger.data import scan
from vlm_merger.data.mixture import read_mixture
from vlm_merger.data.store import Store
from vlm_merger.support.settings import CONFIGS, merge


def numbered(folder, name, rows):
    return write_rows(folder / f"{name}.jsonl", [chat(name, str(number)) for number in range(rows)])


def answers(folder, split="train"):
    return [(row.sample.turns[0].text, int(row.sample.turns[1].text)) for row in Store(folder, split)]


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def pictures(tmp_path):
    """Eight rows with a picture each, in tmp_path/source."""
    rows = [chat("<image>", str(n), images=[f"{n}.jpg"]) for n in range(8)]
    path = write_rows(tmp_path / "source/rows.jsonl", rows)
    for n in range(8):
        (path.parent / f"{n}.jpg").write_bytes(picture_bytes(300, 300, n, "JPEG"))
    return path


def test_the_report_names_each_bad_file(pictures, tmp_path):
    folder = pictures.parent
    (folder / "1.jpg").unlink()
    (folder / "2.jpg").write_bytes(b"")
    (folder / "3.jpg").write_text("<html>404</html>")
    (folder / "4.jpg").write_bytes((folder / "4.jpg").read_bytes()[:2000])
    (folder / "5.jpg").write_bytes(b"P6 20000 20000 255\n")
    printed = cli("data", "prepare", pictures, "--workers", 1, "--out", tmp_path / "out")
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (report["rows"], report["kept"], [entry["row"] for entry in report["rejected"]]) == (8, 4, [1, 2, 3, 5])
    assert report["sources"][0]["reasons"] == {"unreadable file": 2, "missing file": 1, "too many pixels": 1}
    assert report["modalities"] == {"image": {"rows": 4, "share": 1.0}} and report["lengths"] == [
        {"characters_up_to": 32, "rows": 4}
    ]
    assert "row 1 (line 2): missing file: 1.jpg" in " ".join(printed.split())

    report, _ = prepared(pictures, tmp_path / "out", check="decode")
    assert [entry["row"] for entry in report["rejected"]] == [1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match=r"rows.jsonl, row 1 \(line 2\): missing file"):
        prepared(pictures, tmp_path / "out", strict=True)
    with pytest.raises(ValueError, match="Only 4 of the 8 rows"):
        prepared(pictures, tmp_path / "out", min_kept=0.9)
    assert len(Store(tmp_path / "out")) == 3  # the failures left the last good set alone


def test_only_what_changed_is_scanned_again(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "PART_ROWS", 2)
    out, late = tmp_path / "out", pictures.parent / "5.jpg"
    late.rename(tmp_path / "late")
    assert prepared(pictures, out)[0]["kept"] == 7
    before = stamps(out)
    with monkeypatch.context() as patch:
        patch.setattr(scan, "read_rows", None)
        assert prepared(pictures, out)[0]["kept"] == 7 and stamps(out) == before

    (tmp_path / "late").rename(late)
    assert prepared(pictures, out)[0]["kept"] == 8
    assert [path.stem.split("-")[1] for path in out.glob("parts/*.arrow") if stamps(out)[path] != before.get(path)] == [
        "2"
    ]

    for picture in pictures.parent.glob("*.jpg"):
        picture.unlink()
    with pytest.raises(ValueError, match="no usable rows"):
        prepared(pictures, out)
    assert [number for _, number in answers(out)] == list(range(8))  # a failed scan leaves the set whole
    write_rows(pictures, [chat("new", "1")])
    prepared(pictures, out)
    assert answers(out) == [("new", 1)] and len(list(out.glob("parts/*.arrow"))) == 1


def test_a_file_that_is_replaced_by_one_of_the_same_size_and_time_is_noticed(folder):
    def replace(file, write):
        before = file.stat()
        write(file)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert file.stat().st_size == before.st_size

    noise().save(folder / "a.bmp")
    file = write_rows(folder / "rows.jsonl", [chat("<image>", "1", images=["a.bmp"])])
    prepared(file, folder / "data")
    replace(folder / "a.bmp", noise(seed=1).save)
    assert (pixels(prepared(file, folder / "data")[1][0]) == noise(seed=1)).all()
    replace(file, lambda path: write_rows(path, [chat("<image>", "2", images=["a.bmp"])]))
    assert prepared(file, folder / "data")[1][0].sample.turns[1].text == "2"


def test_several_workers_make_the_same_set(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "PART_ROWS", 1)
    (pictures.parent / "3.jpg").unlink()
    reports = [prepared(pictures, tmp_path / str(workers), workers=workers)[0] for workers in (1, 2)]
    assert reports[0] == reports[1] and reports[0]["kept"] == 7
    assert Store(tmp_path / "1").identity == Store(tmp_path / "2").identity


def test_an_interrupted_scan_resumes(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "PART_ROWS", 2)
    read_rows, out = scan.read_rows, tmp_path / "out"

    def interrupted(path, files):
        yield from list(read_rows(path))[:7]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scan, "read_rows", interrupted)
        prepared(pictures, out)
    with pytest.raises(ValueError, match="not a prepared data set"):
        Store(out)
    done = stamps(out)
    prepared(pictures, out)
    prepared(pictures, tmp_path / "unbroken")
    assert done and done.items() <= stamps(out).items()
    assert Store(out).fingerprint == Store(tmp_path / "unbroken").fingerprint


def test_prepared_data_survives_moves(pictures, tmp_path):
    prepared(pictures, tmp_path / "source/out")
    fingerprint = Store(tmp_path / "source/out").fingerprint
    (tmp_path / "source").rename(tmp_path / "together")
    assert pixels(Store(tmp_path / "together/out")[3]).shape == (300, 300, 3)

    (tmp_path / "together/out").rename(out := tmp_path / "apart")
    with pytest.raises(ValueError, match="media_root=DIR"):
        Store(out).require_media()
    assert pixels(Store(out, media_root=tmp_path / "together")[3]).shape == (300, 300, 3)
    parts = stamps(out / "parts")
    prepared(tmp_path / "together/rows.jsonl", out)
    Store(out).require_media()
    assert Store(out).fingerprint == fingerprint and stamps(out / "parts") == parts


def test_a_newer_format_is_refused(mixed, tmp_path):
    shutil.copytree(mixed, tmp_path, dirs_exist_ok=True)
    manifest = json.loads((mixed / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        Store(tmp_path)


def test_a_mixture_draws_shuffles_and_holds_out(tmp_path):
    numbered(tmp_path, "a", 100), numbered(tmp_path, "数据", 50)
    lines = ["# mine", "seed: 3", "", "sources:", "- {path: a.jsonl, count: 30, held_out: 5}"]
    text = "\ufeff" + "\r\n".join([*lines, "- {path: 数据.jsonl, share: 50%}"])
    (mixture := tmp_path / "MIX.YAML").write_bytes(text.encode())
    for out, seed in [("one", []), ("two", []), ("other", ["--seed", 4])]:
        cli("data", "prepare", mixture, "--workers", 1, "--out", tmp_path / out, *seed)
    rows, held = answers(tmp_path / "one"), answers(tmp_path / "one", "held_out")
    assert Counter(name for name, _ in rows) == {"a": 30, "数据": 25} and len(set(rows + held)) == 60
    assert {name for name, _ in rows[:15]} == {"a", "数据"}
    assert rows == answers(tmp_path / "two") and set(rows) != set(answers(tmp_path / "other"))


def test_llava_next_mixtures(tmp_path):
    strategies = {"a": "all", "b": "first:3", "c": "end:25%", "d": "random:4", "e": "first:99"}
    entries = "".join(
        f"  - json_path: {numbered(tmp_path, n, 10)}\n    sampling_strategy: {s}\n" for n, s in strategies.items()
    )
    (tmp_path / "mix.yaml").write_text(f"datasets:\n{entries}")
    prepared(tmp_path / "mix.yaml", tmp_path / "out")
    drawn = {name: sorted(n for source, n in answers(tmp_path / "out") if source == name) for name in strategies}
    assert drawn["a"] == drawn["e"] == list(range(10)) and drawn["b"] == [0, 1, 2] and drawn["c"] == [7, 8, 9]
    assert len(drawn["d"]) == 4


@pytest.mark.parametrize(
    "text, message",
    [
        ("sources: [{path: a.jsonl, cuont: 3}]", "Did you mean 'sources.count'"),
        ("sources: [{path: a.jsonl, count: 11}]", "10 usable rows, and its count is 11"),
        ("sources: [{path: a.jsonl, count: 1, share: 0.5}]", "not both"),
        ("sources: [{path: a.jsonl, held_out: 10}]", "too few"),
        ("sources: [{path: a.jsonl, media_root: gone}]", "media root"),
        ("sources: [{path: b.jsonl}]", "b.jsonl does not exist"),
        ("seed: 1\nsources: [{path: a.jsonl}]\nseed: 2", "(?s)stands twice.*line 3"),
        ("datasets: [{json_path: a.jsonl, sampling_strategy: most}]", "sampling_strategy 'most'"),
    ],
)
def test_bad_mixtures_say_why(tmp_path, text, message):
    numbered(tmp_path, "a", 10)
    (tmp_path / "mix.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        prepared(tmp_path / "mix.yaml", tmp_path / "out")


def test_a_hub_set_loads_by_id_without_its_copies_and_test_split(tmp_path, monkeypatch):
    (tmp_path / "hub/data").mkdir(parents=True)
    for name in ("train-00000", "train-00001", "test-00000"):
        pq.write_table(pa.Table.from_pylist([chat(name, "1")]), tmp_path / f"hub/data/{name}.parquet")
    write_rows(tmp_path / "hub/raw.json", [chat("copy", "1")])
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *a, **k: asked.append((a, k)) or str(tmp_path / "hub")
    )
    prepared("some/set", tmp_path / "out")
    assert answers(tmp_path / "out") == [("train-00000", 1), ("train-00001", 1)]
    prepared("hf://datasets/some/set/data/test-*", tmp_path / "out")
    assert answers(tmp_path / "out") == [("test-00000", 1)]
    assert asked[1] == (("some/set",), {"repo_type": "dataset", "allow_patterns": ["data/test-*", "data/test-*/*"]})


def test_urls_are_fetched_only_on_request(pictures, tmp_path):
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=pictures.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{name}" for name in ("0.jpg", "gone.jpg")]
        path = write_rows(tmp_path / "remote.jsonl", [*(chat("q", "a", images=[url]) for url in urls), chat("q", "a")])
        assert "--fetch-urls" in prepared(path, tmp_path / "out")[0]["rejected"][0]["reason"] and not requests
        report, rows = prepared(path, tmp_path / "out", fetch_urls=True)
        shutil.copy(pictures.parent / "1.jpg", pictures.parent / "gone.jpg")
        assert prepared(path, tmp_path / "out", fetch_urls=True)[0]["kept"] == 3 and requests.count("/0.jpg") == 1
        server.shutdown()
    assert "gone.jpg" in report["rejected"][0]["reason"] and pixels(rows[0]).shape == (300, 300, 3)


def test_the_papers_sets_as_they_are_laid_out(tmp_path, encoder):
    picture, root = picture_bytes(kind="JPEG"), tmp_path / "downloads"
    write_rows(
        root / "LLaVA-Pretrain/blip_laion_cc_sbu_558k.json", [llava("Say.\n<image>", "a", image="00453/004539375.jpg")]
    )
    write_zip(root / "LLaVA-Pretrain/images.zip", {"00453/004539375.jpg": picture})
    run(ROOT / "data_prep/stage1.sh", root, "--strict", OUT=tmp_path / "stage1")
    assert pixels(Store(tmp_path / "stage1")[0]).shape == (64, 96, 3)

    (root / "LLaVA-NeXT-Data/data").mkdir(parents=True)
    table = pa.Table.from_pylist(
        [llava("<image>\nq", "a", image={"bytes": picture, "path": None}), llava("q", "a", image=None)]
    )
    pq.write_table(table, root / "LLaVA-NeXT-Data/data/train-00000-of-00250.parquet")
    write_rows(
        root / "M4-Instruct-Data/m4_instruct_annotations.json",
        [llava("<image><image>", "a", image=["HQ/1.jpg"] * 2)] * 3,
    )
    write_zip(root / "M4-Instruct-Data/HQ.zip", {"HQ/1.jpg": picture})
    for subset in ("0_30_s_academic", "1_2_m_youtube"):
        write_rows(
            root / f"LLaVA-Video-178K/{subset}/{subset}_cap_processed.json",
            [llava("<image>\nq", "a", video=f"{subset}.mp4")] * 2,
        )
        write_clip(root / f"LLaVA-Video-178K/{subset}/{subset}.mp4")
    mixture = read_mixture(CONFIGS / "data/instructions-1.4m.yaml")
    assert [source.count for source in mixture.sources] == [None, 200_000, 400_000]
    sources = [
        merge(source.model_dump(), {"count": source.count and source.count // 100_000}) for source in mixture.sources
    ]
    (root / "small.yaml").write_text(json.dumps({"sources": sources}))
    report, rows = prepared(root / "small.yaml", tmp_path / "stage2", strict=True)
    assert {name: found["rows"] for name, found in report["modalities"].items()} == {
        "video": 4,
        "multi-image": 2,
        "image": 1,
        "text": 1,
    }
    assert all(encode(encoder, row).supervised.any() for row in rows)


@needs_samples
@pytest.mark.parametrize(
    "file, root, kept, rejected",
    [
        ("qwen3-vl/demo/single_images.json", "qwen3-vl", 3, 0),
        ("qwen3-vl/demo/video.json", "qwen3-vl/demo/videos", 1, 2),
        ("llama-factory/mllm_demo.json", "llama-factory", 6, 0),
        ("llama-factory/mllm_video_demo.json", "llama-factory", 3, 0),
        ("llama-factory/identity.json", "llama-factory", 91, 0),
        ("llama-factory/v1_multimodal_demo.jsonl", None, 24, 0),
    ],
)
def test_real_lists(tmp_path, encoder, file, root, kept, rejected):
    (tmp_path / "data").symlink_to(SAMPLES / "llama-factory")
    report, rows = prepared(
        SAMPLES / file, tmp_path / "out", media_root=SAMPLES / root if root else tmp_path, check="decode"
    )
    assert (report["kept"], len(report["rejected"])) == (kept, rejected)
    for row in rows[:6]:
        assert encode(encoder, row).grids == encoder.layout(row.sample).grids


def test_a_replaced_container_is_noticed(tmp_path):
    rows = [chat("<image>", str(n), images=[{"bytes": picture_bytes(seed=n)}]) for n in range(3)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    prepared(tmp_path / "a.parquet", tmp_path / "out")
    Store(tmp_path / "out").require_media()
    pq.write_table(pa.Table.from_pylist(rows[1:]), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"a\.parquet has changed"):
        Store(tmp_path / "out").require_media()
