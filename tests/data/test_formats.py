import base64
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.common import llava, outcomes, pixels, texts, write_tar, write_zip
from tests.helpers import chat, noise, picture_bytes, prepared, write_clip, write_rows
from vlm_merger.data import limits
from vlm_merger.data.reading import json_rows
from vlm_merger.data.sample import Turn

Q, A = "What is this?", "一只猫 🐈"
TURNS = [Turn("user", [None, Q]), Turn("assistant", [A], True)]
PICTURE = picture_bytes()
URI = "data:image/png;base64," + base64.b64encode(PICTURE).decode()


def typed(*parts):
    return chat(list(parts), [{"type": "text", "text": A}])


TEXT_PART = {"type": "text", "text": Q}
LAYOUTS = {
    "llava": llava(f"<image>\n{Q}", A, image="a.png", id="004539375"),
    "m4": llava(f"<image>{Q}", A, image=["a.png"], sample_id=7),
    "swift": chat(f"<image>{Q}", A, images=["a.png"]),
    "swift untagged": chat(Q, A, images="a.png"),
    "swift query": {"query": f"<image>{Q}", "response": A, "history": [], "system": None, "images": ["a.png"]},
    "swift data URI": chat(Q, A, images=[URI]),
    "swift bytes and path": chat(Q, A, images=[{"bytes": None, "path": "a.png"}]),
    "alpaca": {"instruction": f"<image>{Q}", "input": "", "output": A, "images": ["a.png"]},
    "factory v1": chat(
        [{"type": "image_url", "value": "a.png"}, {"type": "text", "value": Q}], [{"type": "text", "value": A}]
    ),
    "qwen-vl-utils": typed({"type": "image", "image": "./a.png"}, TEXT_PART),
    "openai": typed({"type": "image_url", "image_url": {"url": URI}}, TEXT_PART),
    "trl": typed({"type": "image", "text": None}, TEXT_PART | {"image": None}) | {"images": ["a.png"]},
    "trl completion": {
        "prompt": chat(Q)["messages"],
        "completion": [{"role": "assistant", "content": A}],
        "image": "a.png",
    },
    "cauldron": {"texts": [{"user": Q, "assistant": A, "source": "x"}], "images": ["a.png"]},
    "packed": [llava(f"<image>\n{Q}", A, image="a.png")],
}


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_every_layout_becomes_the_same_sample(tmp_path, suffix):
    (tmp_path / "a.png").write_bytes(PICTURE)
    report, rows = prepared(write_rows(tmp_path / f"rows{suffix}", list(LAYOUTS.values())), tmp_path / "out")
    assert report["rejected"] == [] and report["untagged"] == 5
    for name, row in zip(LAYOUTS, rows, strict=True):
        assert row.sample.turns == TURNS and np.array_equal(pixels(row), noise()), name


@pytest.mark.parametrize("container", ["parquet", "stream", "file"])
def test_pictures_are_read_from_their_cells(tmp_path, container):
    rows = [llava(f"<image>\n{n}", A, image={"bytes": picture_bytes(seed=n), "path": "dead.png"}) for n in range(70)]
    rows += [llava("Text only", A, image=None), llava("<image>", A, image={"bytes": None, "path": "/dead.png"})]
    table, path = pa.Table.from_pylist(rows), tmp_path / "shard.data"  # known by content, not by name
    if container == "parquet":
        pq.write_table(table, path, row_group_size=40)
    else:
        with getattr(pa.ipc, f"new_{container}")(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=40)
    report, found = prepared(path, tmp_path / "out")
    assert [(entry["row"], entry["reason"]) for entry in report["rejected"]] == [(71, "missing file: /dead.png")]
    assert all(np.array_equal(pixels(found[n]), noise(seed=n)) for n in (69, 0, 39, 33, 40))
    assert not found[70].sample.media
    assert (
        sum(file.stat().st_size for file in (tmp_path / "out/parts").iterdir())
        < sum(len(r["image"]["bytes"]) for r in rows[:70]) / 10
    )


def test_a_list_of_pictures_in_parquet(tmp_path):
    images = [{"bytes": picture_bytes(seed=n), "path": None} for n in range(3)]
    pq.write_table(
        pa.Table.from_pylist([{"texts": [{"user": Q, "assistant": A}] * 2, "images": images}]), tmp_path / "a.parquet"
    )
    (row,) = prepared(tmp_path / "a.parquet", tmp_path / "out")[1]
    assert row.sample.turns[0].parts == [None, None, None, Q] and row.sample.answers == [1, 3]
    assert all(np.array_equal(pixels(row, n), noise(seed=n)) for n in range(3))


def test_webdataset_shards(tmp_path):
    members = {f"k.img{n}.jpg": picture_bytes(seed=n) for n in sorted(range(12), key=str)}
    members["k.json"] = json.dumps({"prompts": ["<image>\nSay"] * 12, "captions": list(map(str, range(12)))}).encode()
    members |= {
        "007.jpg": PICTURE,
        "007.json": json.dumps(llava(f"<image>\n{Q}", A)["conversations"]).encode(),
        "lone.jpg": PICTURE,
    }
    report, rows = prepared(write_tar(tmp_path / "shard.tar", members), tmp_path / "out")
    assert all(
        rows[n].sample.turns[1].text == str(n) and np.array_equal(pixels(rows[n]), noise(seed=n)) for n in range(12)
    )
    assert rows[12].sample.turns == TURNS and "--prompt TEXT" in report["rejected"][0]["reason"]


@pytest.mark.parametrize("write, name", [(write_zip, "images.zip"), (write_tar, "images.tar")])
@pytest.mark.parametrize("as_root", [False, True])
def test_archives_are_read_in_place(tmp_path, write, name, as_root):
    members = {"00/猫.png": PICTURE, "./b.png": PICTURE, "images/c.png": PICTURE, "../escape.png": PICTURE}
    members |= {f"frames/{n}.png": picture_bytes(seed=n) for n in (10, 2, 1)}
    members["v.mp4"] = write_clip(tmp_path / "clip.mp4").read_bytes()
    (root := tmp_path / "root").mkdir()
    archive = write(root / name, members)
    rows = [chat(Q, A, images=[path]) for path in ("00/猫.png", "images/b.png", "c.png", "00\\猫.png", "../escape.png")]
    rows += [chat(Q, A, videos=[path]) for path in ("frames", "v.mp4")]
    report, found = prepared(
        write_rows(tmp_path / "rows.json", rows), tmp_path / "out", media_root=archive if as_root else root
    )
    assert report["rejected"] == [] and all(np.array_equal(pixels(row), noise()) for row in found[:5])
    assert [place["path"] for place in found[5].sample.media[0].places] == [f"frames/{n}.png" for n in (1, 2, 10)]
    assert pixels(found[6]).shape == (64, 128, 3)
    assert list(root.iterdir()) == [archive] and not (tmp_path / "escape.png").exists()


def test_archives_that_must_be_unpacked_say_how(tmp_path):
    write_tar(tmp_path / "videos 1.tar.gz", {"a.png": PICTURE}, "w:gz")
    write_zip(tmp_path / "split.zip", {"b.png": PICTURE})
    (tmp_path / "split.z01").touch()
    (tmp_path / "cut.zip").write_bytes((tmp_path / "split.zip").read_bytes()[:200])
    report, _ = prepared(
        write_rows(tmp_path / "rows.jsonl", [chat(Q, A, images=["a.png"]), chat(Q, A)]), tmp_path / "out"
    )
    advice = "\n".join(report["advice"])
    assert f"tar -xf '{tmp_path}/videos 1.tar.gz'" in advice and "zip -s 0" in advice and "cut.zip is damaged" in advice
    with pytest.raises(ValueError, match="Unpack it: tar -xf"):
        prepared(tmp_path / "videos 1.tar.gz", tmp_path / "other")


def test_a_name_in_two_archives_is_not_guessed(tmp_path):
    for name in ("one.zip", "two.zip"):
        write_zip(tmp_path / name, {"a.png": PICTURE})
    rows = [chat(Q, A, images=["a.png"]), chat(Q, A, images=["two/a.png"])]
    report, _ = prepared(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out")
    assert report["kept"] == 1 and "ambiguous file" in report["rejected"][0]["reason"]


def test_tags_history_and_loss_flags(folder):
    write_clip(folder / "v.mp4")
    muted = chat("1", "a", "2", "b", "<image>3", images=["unused.png"])
    muted["messages"][1]["loss"] = False
    rows = [
        llava("<image>\nWhat?", "x", video="v.mp4"),
        chat("<video>", "x", videos=[["a.png", "a.png"]]),
        llava("Q\n<image>", "x", image="a.png"),
        chat("Q", "Use <image> or <video>."),
        llava("How many?", 6),
        {"system": "S", "history": [["q", "a"]], "query": "Q", "response": "A"},
        muted,
        {"prompt": chat("1", "a", "2")["messages"], "completion": "b"},
    ]
    video, stills, tag_last, tag_in_answer, number, history, muted, completion = outcomes(folder, rows)
    assert [media.kind for media in video.media] == ["video"] and video.turns[0].parts == [None, "What?"]
    assert stills.media[0].frames == 2
    assert tag_last.turns[0].parts == ["Q", None]
    assert tag_in_answer.turns[1].parts == ["Use <image> or <video>."]
    assert number.turns[1].text == "6"
    assert [(turn.role, turn.text) for turn in history.turns[:3]] == [
        ("system", "S"),
        ("user", "q"),
        ("assistant", "a"),
    ]
    assert muted.answers == [3] and len(muted.turns) == 4 and not muted.media
    assert completion.answers == [3]


BAD_ROWS = [
    (llava("<image><image>", "x", image=list("abcd")), "2 <image> tags for 4 images"),
    (chat("<image>", "x"), "1 <image> tags for 0 images"),
    (chat("<video>", "x", images=["a"]), "1 <video> tags for 0 videos"),
    (
        {"conversations": [{"from": "gpt", "value": "x"}, *llava("q", "a")["conversations"]]},
        "begins with the assistant",
    ),
    (chat("q"), "nothing to supervise"),
    (chat("q", " \n"), "nothing to supervise"),
    (chat("q", None), "turn 1 is empty"),
    (chat(None, "a"), "expected text"),
    (chat("q", "a", audios=["a.mp3"]), "audio"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "unsupported role"),
    ({"messages": "text"}, "list of objects"),
    ({"question": " ", "answer": "a"}, "empty question"),
    ({"frage": "q"}, "unknown layout"),
    ({"question": "q"}, "no answer among the keys question"),
    (chat("q", "a", images=[7]), "expected a path"),
    (chat("q", "a", images=[{"table": "x", "cell": [0]}]), "expected a path"),
    (chat("q", "a", images=["a"] * 2000), "too many media"),
    (chat("q" * 2_000_001, "a"), "too much text"),
    (chat("q", "a", videos=[[]]), "bad frame list"),
    ("text", "not an object"),
]


def test_bad_rows_say_why(folder):
    rows, reasons = zip(*BAD_ROWS, strict=True)
    for outcome, reason in zip(outcomes(folder, rows), reasons, strict=True):
        assert reason in outcome


ROWS = [chat("Ünï\u2028кöд 文字 [,]", A, id="007"), chat('Line\r\nbreak \\ " }', "b", id=7), chat("c", "d", id=7)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
SAVED = {
    "lines with a mark, CRLF and blanks": "\ufeff\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n",
    "lines with no last break": "\n".join(LINES),
    "joined files": "".join(f"\ufeff{line}\n" for line in LINES),
    "packed lines": f"[{LINES[0]}, {LINES[1]}]\n[{LINES[2]}]\n",
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array on one line": json.dumps(ROWS),
    "array with a mark and CRLF": "\ufeff\r\n"
    + json.dumps(ROWS, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    + "\r\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / "rows.json").write_bytes(SAVED[name].encode())
    rows = prepared(tmp_path / "rows.json", tmp_path / "out")[1]
    assert texts(rows) == [[turn["content"] for turn in row["messages"]] for row in ROWS]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_reads_the_same_wherever_its_pieces_end(tmp_path, monkeypatch, indent):
    rows = [row | {"x": [True, None, -1.5e-10, float("-inf")]} for row in ROWS]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows, indent=indent))
    for piece in range(1, 200):
        monkeypatch.setattr(json_rows, "PIECE", piece)
        assert [row for _, row in json_rows.read_json_rows(path)] == rows


def test_a_broken_line_loses_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 500_000)
    good = json.dumps(chat("q", "a")).encode()
    lines = [good, b"", b'{"messages": [', b"oops", b"[" * 100_000, b"x" * 600_000]
    lines += [good[:-1] + b', "x": ' + b"[" * 40 + b"]" * 40 + b"}", good.replace(b'"a"', b'"\\ud83d"'), good]
    (path := tmp_path / "rows.jsonl").write_bytes(b"\n".join(lines))
    report, rows = prepared(path, tmp_path / "out")
    reasons = ["invalid JSON", "invalid JSON", "nested too deeply", "row too large", "nested too deeply", "not UTF-8"]
    assert [(e["file"], e["row"], e["line"], e["reason"].partition(":")[0]) for e in report["rejected"]] == [
        (str(path), row, row + 2, reason) for row, reason in enumerate(reasons, start=1)
    ]
    assert [row.name for row in rows] == [f"{path}, row 0 (line 1)", f"{path}, row 7 (line 9)"]


@pytest.mark.parametrize(
    "content, message",
    [
        (f"[\n{LINES[2]},\n{{oops}},\n{LINES[2]}]".encode(), r"row 1 \(line 3\): invalid JSON"),
        (f"[\n{LINES[2]},\n{LINES[2]}".encode(), "cut short"),
        (f"[\n{LINES[2]},\n{LINES[2][:30]}".encode(), r"row 1 \(line 3\): invalid JSON"),
        (f"[\n{LINES[2]}\n]\n[\n{LINES[2]}\n]".encode(), "more text after"),
        (b"[" * 100_000, "nested too deeply"),
        (LINES[2].encode("utf-16"), "not UTF-8"),
        (b"question,answer\na,b\n", "not UTF-8 JSON"),
        (b"PAR1 and no more", "cut short"),
        (b"", "no usable rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named(tmp_path, content, message):
    (tmp_path / "rows.json").write_bytes(content)
    with pytest.raises(ValueError, match=message) as raised:
        prepared(tmp_path / "rows.json", tmp_path / "out")
    assert "rows.json" in str(raised.value) and not (tmp_path / "out/manifest.json").exists()
