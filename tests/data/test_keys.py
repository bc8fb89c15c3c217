"""Every key of a row is used, harmless, reported, or a reason to reject the row."""

import re
import shlex
from shutil import copytree

import pytest
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from tests.data.common import outcomes
from tests.helpers import chat, cli, encode, frame_number, noise, numbered_frame, write_clip, write_rows
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.media import Reader
from vlm_merger.data.store import Store
from vlm_merger.support.files import read_json

PLAIN = chat("What?", "A kettle.")


def turn(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def with_answer(**keys):
    return {"messages": [PLAIN["messages"][0], turn("Wrong.", **keys), *PLAIN["messages"]]}


@pytest.fixture
def read(tmp_path):
    """Prepares rows beside a picture of 200×100, and returns the report and the set."""
    noise(200, 100).save(tmp_path / "a.png")

    def go(rows, *options):
        file = write_rows(tmp_path / "rows.jsonl", [*rows, PLAIN])
        cli("data", "prepare", file, "--out", tmp_path / "data", "--workers", 1, "--min-kept", 0, *options)
        return read_json(tmp_path / "data/report.json"), list(Store(tmp_path / "data"))[:-1]

    return go


@pytest.mark.parametrize(
    "row",
    [
        PLAIN | {"imgs": ["a.png"]},
        PLAIN | {"image_path": "a.png"},
        {"file_name": "a.png", "question": "What?", "answer": "A kettle."},
        {"Image Path": "a.png", "Query": "What?", "Label": ["A kettle."]},
        chat("<img>a.png</img>\nWhat?", "A kettle."),
        {"question": "<image 1>What?", "image_1": "a.png", "image_2": None, "answer": "A kettle."},
    ],
)
def test_a_picture_under_another_key_is_read(read, row):
    report, (found,) = read([row])
    sample, notes = found.sample, report["notes"]
    assert [turn.parts for turn in sample.turns] == [[None, "What?"], ["A kettle."]] and not notes
    assert [media.places for media in sample.media] == [[{"path": "a.png"}]]


@pytest.mark.parametrize(
    "row",
    [
        PLAIN | {"scan": "a.png"},
        PLAIN | {"meta": {"page": ["a.png"]}},
        PLAIN | {"photo": "a"},
        PLAIN | {"tools": [{"name": "zoom"}]},
        PLAIN | {"loss_mask": [0, 1]},
        with_answer(reasoning_content="Hm."),
        with_answer(weight=0.5),
        chat("Find <bbox>", "There."),
        chat("<audio>What?", "A kettle."),
    ],
)
def test_what_could_change_the_learning_rejects_the_row_and_the_advice_works(read, row):
    report, rows = read([row])
    assert not rows and len(report["rejected"]) == 1
    (advice,) = re.findall(r"--ignore \S+", report["rejected"][0]["reason"])
    assert len(read([row], *shlex.split(advice))[1]) == 1


def test_a_column_can_be_given_its_role(read):
    row = {"scan": "a.png", "Frage": "What?", "Antwort": "A kettle."}
    assert re.search("keys scan, frage, antwort.*--column question=KEY", read([row])[0]["rejected"][0]["reason"])
    columns = "--column=question=Frage", "--column=answer=Antwort"
    assert "--column image=scan" in read([row], *columns)[0]["rejected"][0]["reason"]
    (found,) = read([row], *columns, "--column=image=scan")[1]
    assert [turn.parts for turn in found.sample.turns] == [[None, "What?"], ["A kettle."]]


def test_other_keys_are_reported_with_a_count_and_an_example(read):
    report, rows = read([PLAIN | {"id": 1}, PLAIN | {"topic": "tea"}, PLAIN | {"topic": "pots"}])
    (note,) = report["notes"]
    assert len(rows) == 3 and note["first"].endswith("row 1")
    assert (note["subject"], note["rows"], note["example"]) == ("the key 'topic' is not read", 2, "'tea'")


@pytest.mark.parametrize("keys", [{"weight": 0}, {"loss": "False"}, {"train": False}, {"loss_scale": 0.0}])
def test_a_turn_that_is_switched_off_is_not_supervised(folder, keys):
    assert outcomes(folder, [with_answer(**keys)])[0].answers == [3]


def test_a_row_that_is_labelled_undesirable_is_left_out(folder):
    desirable, undesirable = outcomes(folder, [PLAIN | {"label": True}, PLAIN | {"label": False}])
    assert desirable.answers == [1] and "not to learn" in undesirable


def test_a_system_prompt_and_an_input_of_zero_are_used(folder):
    row = {"system_prompt": "Be brief.", "instruction": "Add one.", "input": 0, "output": 1}
    assert [turn.text for turn in outcomes(folder, [row])[0].turns] == ["Be brief.", "Add one.\n0", "1"]


@pytest.mark.parametrize(
    ("keys", "trained", "references"),
    [
        ({"answer": ["3", "three"]}, "3", ["3", "three"]),
        ({"answer": [10, 20, 110, 60]}, "[10, 20, 110, 60]", []),
        ({"answers": [{"answer": a} for a in "abbbbbbccc"]}, "b", list("abbbbbbccc")),
        ({"options": ["pot", "mug"], "answer": "B"}, "B", ["B", "B. mug", "mug"]),
        ({"choices": ["pot", "mug"], "answer": 0}, "A", ["A", "A. pot", "pot"]),
        ({"A": "pot", "B": "mug", "C": None, "answer": "mug"}, "B", ["B", "B. mug", "mug"]),
    ],
)
def test_answers_that_are_not_one_text(folder, keys, trained, references):
    question, answer = outcomes(folder, [{"question": "What?", **keys}])[0].turns
    assert (answer.text, list(answer.references)) == (trained, references)
    assert ("\nA. pot\nB. mug\n" in question.text) == (trained in "AB")


def test_a_choice_that_could_mean_two_options_is_not_guessed(folder):
    assert "could mean A or B" in outcomes(folder, [{"question": "How many?", "options": [1, 2], "answer": 1}])[0]


def test_boxes_are_filled_in_from_0_to_1000(read):
    row = chat("<image>Find the <ref-object>.", "<bbox>", images=["a.png"])
    boxes = [{"bbox": [[20, 10, 100, 50]]}, {"bbox": [[0.1, 0.1, 0.5, 0.5]], "bbox_type": "norm1"}]
    report, rows = read([row | {"objects": {"ref": ["pot"], **box}} for box in [*boxes, {"bbox": [[0, 0, 300, 50]]}]])
    assert [[turn.text for turn in row.sample.turns] for row in rows] == [["Find the pot.", "[100, 100, 500, 500]"]] * 2
    assert "outside its picture of 200×100" in report["rejected"][0]["reason"]


def test_a_segment_has_its_own_frames_and_their_true_times(read, encoder, tmp_path):
    write_clip(tmp_path / "clip.mp4", frames=100, fps=10)
    row = chat("<video>When?", "Now.", videos=["clip.mp4"])
    part = {"type": "video", "video": "clip.mp4", "video_start": "0:06", "video_end": 8}
    typed = chat([part, {"type": "text", "text": "When?"}], "Now.")
    report, rows = read([row | {"video_start": 6, "video_end": 8}, typed, row | {"video_start": 12}])
    assert len(rows) == 2 and "segment" in report["rejected"][0]["reason"]
    for found in rows:
        frames, times = Reader(found.roots).decode(found.sample.media[0], 3, lambda frame: frame)
        assert list(map(frame_number, frames)) == [60, 70, 80] and times == pytest.approx([6, 7, 8])
        assert all(6 < time < 8 for time in encode(encoder, found).timestamps[0])


@pytest.mark.parametrize("rate", [{"fps": 0.5}, {"sample_fps": "0.5"}])
def test_a_rows_frame_rate_is_honoured(read, encoder, tmp_path, rate):
    for number in range(4):
        Image.fromarray(numbered_frame(number, 128, 64)).save(tmp_path / f"{number}.png")
    write_clip(tmp_path / "clip.mp4", frames=160, fps=10)
    videos = [[f"{number}.png" for number in range(4)], "clip.mp4"]
    stills, clip = read([chat("<video>When?", "Now.", videos=[video], **rate) for video in videos])[1]
    assert encode(encoder, stills).timestamps == [[1, 5]]
    assert encoder.layout(clip.sample).views[0].frames == 8


def test_box_tokens_have_the_same_ids_in_training_and_in_the_export(stock, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(source := copytree(stock, tmp_path / "stock"))
    tokenizer.add_tokens(["<|box_start|>", "<|box_end|>"], special_tokens=True)
    tokenizer.save_pretrained(source)
    cli("assemble", "--vision", source, "--out", tmp_path / "model")
    theirs = AutoProcessor.from_pretrained(tmp_path / "model", trust_remote_code=True).tokenizer
    encoder, text = ModelSource(str(tmp_path / "model")).preprocessing.encoder(), "cat<|box_start|>(1,2)<|box_end|>"
    assert encoder.text(text) == theirs(text)["input_ids"]
    assert encoder.written([*encoder.text(text), encoder.end]) == text
    assert encoder.end not in encoder.text("<|im_end|>")
