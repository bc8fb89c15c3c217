import base64
import io
import json

import pytest

from tests.helpers import chat, cli, encode, noise, picture_bytes, prepared, write_rows
from vlm_merger.data.store import Store
from vlm_merger.model.errors import UserError


def test_an_exported_set_prepares_to_the_same_tensors(encoder, mixed, media, tmp_path):
    inline = "data:image/png;base64," + base64.b64encode(picture_bytes()).decode()
    noise().save(scan := io.BytesIO(), "PDF", save_all=True, append_images=[noise(seed=1)])
    unlearned = chat("One", "1", "Two", "2")
    unlearned["messages"][1]["loss"] = False
    rows = [
        chat("<image>What?", "Noise", images=[inline]),
        chat("<video>When?", "Now", videos=["clip.mp4"], video_start=0.5, video_end=2, fps=4),
        chat("<video>What?", "Frames", videos=[["a.png", "a.png"]], fps=3),
        chat("Read <image> aloud.", "Two pages", images=[{"bytes": base64.b64encode(scan.getvalue()).decode()}]),
        unlearned,
    ]
    prepared(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "unusual", media_root=media)
    for number, data in enumerate([mixed, tmp_path / "unusual"]):
        cli("data", "export", data, "--out", file := tmp_path / f"{number}.jsonl")
        for before, after in zip(Store(data), prepared(file, tmp_path / str(number))[1], strict=True):
            old, new = encode(encoder, before), encode(encoder, after)
            assert old.input_ids.equal(new.input_ids) and old.supervised.equal(new.supervised)
            assert all(a.equal(b) for a, b in zip(old.patches, new.patches, strict=True))
    assert sorted(path.suffix for path in (tmp_path / "1-media").iterdir()) == [".pdf", ".png"]
    with pytest.raises(UserError, match="already exists"):
        cli("data", "export", mixed, "--out", file)


def test_a_models_answers_are_marked(talkative, media, tmp_path):
    cli("data", "prepare", media, "--prompt", "What?", "--unanswered", "--workers", 1, "--out", tmp_path / "open")
    cli("data", "answer", tmp_path / "open", "--model", talkative, "--max-new-tokens", 3, "--out", tmp_path / "data")
    cli("data", "export", tmp_path / "data", "--out", tmp_path / "rows.jsonl")
    question, answer = json.loads((tmp_path / "rows.jsonl").read_bytes().splitlines()[0])["messages"]
    assert question["content"][0] == {"type": "image", "image": str(media / "a.png")} and answer["model_written"]
    assert answer["content"] + "\n" == cli("ask", talkative, "--image", media / "a.png", "--max-new-tokens", 3, "What?")
    assert prepared(tmp_path / "rows.jsonl", tmp_path / "again")[0]["kept"] == len(Store(tmp_path / "data"))
