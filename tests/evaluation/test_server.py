"""`ask` and `eval` with a URL. tests/serving has them against real servers."""

import io
import json
import signal
import subprocess
import sys
import traceback
from threading import Barrier, Event

import av
import numpy as np
import pytest
from PIL import Image

import vlm_merger
from tests.evaluation.mock_server import completion, failure, files_in, mock_server, tell_width, width_in
from tests.helpers import chat, cli, frame_number, noise, write_clip, write_rows
from vlm_merger import UserError

WIDTHS = range(40, 52)
KEY = "sk-a\\very'secret-key"
INTERRUPTIBLE = """
import signal
from vlm_merger.cli.main import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
main()
"""


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with mock_server() as server:
        yield server


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for width in WIDTHS:
        noise(width, 32, width).save(folder / f"{width}.png")
    return folder


@pytest.fixture(scope="module")
def data(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = [chat("<image>How wide?", str(width), images=[str(photos / f"{width}.png")]) for width in WIDTHS]
    return vlm_merger.prepare(write_rows(folder / "rows.jsonl", rows), folder / "set").path


def failing_on(widths, *reply):
    return lambda request: reply if width_in(request) in widths else tell_width(request)


def asked_widths(server):
    widths = sorted(map(width_in, server.requests))
    server.requests.clear()
    return widths


def rows_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize("ending", ["/v1", "/v1/", "", "/v1/chat/completions"])
def test_one_question(server, photos, ending):
    url = server.url.removesuffix("/v1") + ending
    said = cli("ask", url, "--image", photos / "41.png", "--system", "Be brief.", "--max-new-tokens", 7, "<b>Wide?")
    (request,) = server.requests
    assert said == "41\n" and (request["model"], request["temperature"], request["max_tokens"]) == ("small", 0, 7)
    system, user = request["messages"]
    assert system == {"role": "system", "content": "Be brief."} and user["content"][1]["text"] == "<b>Wide?"
    assert files_in(request) == [(photos / "41.png").read_bytes()]


def test_a_served_result_stands_beside_a_models(server, data, teacher, tmp_path):
    cli("eval", server.url, "--data", data, "--blind", "--out", tmp_path / "served.json")
    served = json.loads((tmp_path / "served.json").read_text())
    assert (served["accuracy"], served["blind_accuracy"], served["prompt_tokens"]) == (1, 0, np.mean(WIDTHS))
    assert "visual_tokens" not in served and served["server"] == server.url

    full = vlm_merger.evaluate(teacher, data, tmp_path / "full.json")
    compared = vlm_merger.compare([tmp_path / "served.json", full], tmp_path / "report")
    difference = compared.arms["small, served"]["difference"]
    assert (difference["points"], difference["verdict"]) == (100, "better")
    assert not any(arm["pareto"] for arm in compared.arms.values())  # the server's cost is unknown
    assert not [warning for warning in compared.summary["warnings"] if "family" in warning or "other" in warning]

    short = vlm_merger.evaluate(teacher, data, tmp_path / "short.json", max_new_tokens=1)
    compared = vlm_merger.compare([tmp_path / "served.json", short], tmp_path / "unfair")
    assert compared.arms["small, served"]["difference"]["verdict"] == "not comparable"


def test_requests_go_together_and_answers_keep_their_rows(server, data):
    together = Barrier(4, timeout=60)
    server.reply = lambda request: (together.wait(), tell_width(request))[1]
    scores = vlm_merger.evaluate(server.url, data, batch_size=4)
    assert [row["answer"] for row in scores["rows"]] == list(map(str, WIDTHS))


@pytest.mark.parametrize("status", [429, 503])
def test_the_client_retries(server, photos, status):
    replies = iter([failure(status), failure(status), completion("Yes.")])
    server.reply = lambda request: next(replies)
    assert vlm_merger.load(server.url).ask("Is it?", photos / "40.png") == "Yes."


@pytest.mark.parametrize(
    "reply", [failure(500), (200, "<html>"), (200, "{cut"), (200, {"choices": []}), completion("4", ending="abort")]
)
def test_a_servers_failure_is_no_wrong_answer(server, data, tmp_path, reply):
    server.reply, out = failing_on([40, 41], *reply), tmp_path / "served.json"
    with pytest.raises(UserError, match="failed on 2 of 12 questions"):
        vlm_merger.evaluate(server.url, data, out)
    assert not out.exists()
    server.reply, server.requests = tell_width, []
    assert vlm_merger.evaluate(server.url, data, out).accuracy == 1
    assert asked_widths(server) == [40, 41, 49, 50, 51]  # the last three show that the server is the same


def test_a_refused_question_fails_alone_and_is_not_kept(server, data, tmp_path):
    server.reply = failing_on([45], *failure(400, "It is too long."))
    scores = vlm_merger.evaluate(server.url, data, tmp_path / "served.json")
    assert scores.accuracy == 11 / 12 and "1 of 12 questions were refused" in scores.warnings[0]
    assert "It is too long." in scores["rows"][5]["error"] and asked_widths(server) == list(WIDTHS)
    server.reply = tell_width
    arms = {"whole": vlm_merger.evaluate(server.url, data, tmp_path / "whole.json"), "refusing": scores}
    assert vlm_merger.compare(arms, tmp_path / "report").arms["refusing"]["score"] == pytest.approx(100 * 11 / 12)
    assert vlm_merger.evaluate(server.url, data, tmp_path / "served.json").accuracy == 1

    server.reply = failing_on(WIDTHS, *failure(400, "It takes no pictures."))
    with pytest.raises(UserError, match=r"answered none .* It takes no pictures"):
        vlm_merger.evaluate(server.url, data)


def test_a_folder_goes_on_after_the_server_has_died(server, photos, tmp_path):
    command = "ask", server.url, "--each", photos, "--out", tmp_path / "answers.jsonl", "--batch-size", 1, "Wide?"
    server.reply = failing_on(WIDTHS[4:], *failure(502))
    with pytest.raises(UserError, match="has stopped answering"):
        cli(*command)
    server.reply, server.requests = failing_on([51], *failure(502)), []
    assert "11 of 12 files" in cli(*command) and 40 not in asked_widths(server)
    assert "502" in rows_of(tmp_path / "answers.jsonl")[-1]["error"]
    server.reply = tell_width
    cli(*command)
    assert asked_widths(server) == [48, 49, 50, 51]
    assert [row["answer"] for row in rows_of(tmp_path / "answers.jsonl")] == list(map(str, WIDTHS))


def test_ctrl_c_does_not_wait_for_the_server(server, photos, tmp_path):
    waiting, released = Event(), Event()

    def hang_on_the_third(request):
        if width_in(request) == WIDTHS[2]:
            waiting.set()
            released.wait()
        return tell_width(request)

    server.reply = hang_on_the_third
    command = "ask", server.url, "--each", photos, "--out", tmp_path / "answers.csv", "--batch-size", "1", "Wide?"
    process = subprocess.Popen([sys.executable, "-c", INTERRUPTIBLE, *command])
    try:
        assert waiting.wait(300)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) != 0
    finally:
        process.kill()
        released.set()
    assert len(list(tmp_path.glob(".answers.csv.progress/answers-*"))) == 2


CHANGES = {
    "smaller pictures": lambda request: completion(str(width_in(request)), min(width_in(request), 50)),
    "other weights": lambda request: completion("A cat.", width_in(request)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_server_does_not_get_the_old_answers(server, photos, data, tmp_path, change):
    commands = [
        ("ask", server.url, "--each", photos, "--out", tmp_path / "answers.csv", "Wide?"),
        ("eval", server.url, "--data", data, "--out", tmp_path / "served.json"),
    ]
    for command in commands:
        cli(*command)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    server.reply = failing_on([51], *completion("Fifty-one.", 51))  # one answer may waver
    cli(*commands[0])
    server.reply = CHANGES[change]
    for command in commands:
        with pytest.raises(UserError, match="have changed"):
            cli(*command)
    assert all(file.read_bytes() == content for file, content in before.items() if not file.name.startswith("."))


def test_another_model_under_the_same_name_is_asked_anew(server, data, tmp_path):
    for root in ("runs/full", "runs/fast"):
        server.listing = 200, {"data": [{"id": "small", "root": root}]}
        vlm_merger.evaluate(server.url, data, tmp_path / "served.json")
        assert asked_widths(server) == list(WIDTHS)
    assert (tmp_path / "served.earlier-1.json").exists()


def test_the_key_is_sent_and_never_written(server, photos, data, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\r\n")
    server.reply = failing_on([42], *failure(400, f"Bad request by Bearer {KEY}"))
    vlm_merger.load(server.url).ask_each("Wide?", photos, tmp_path / "answers.csv")
    vlm_merger.evaluate(server.url, data, tmp_path / "served.json")
    assert {request["key"] for request in server.requests} == {f"Bearer {KEY}"}
    written = [file.read_text() for file in tmp_path.iterdir()]
    assert sum("Bad request by Bearer [OPENAI_API_KEY]" in text for text in written) == 3

    def error_of(url):
        with pytest.raises(UserError, match="OPENAI_API_KEY") as caught:
            vlm_merger.evaluate(url, data)
        return "".join(traceback.format_exception(caught.value))

    urls = server.url, server.url.replace("//", "//me:secret@"), f"{server.url}?key=secret"
    server.reply = failing_on(WIDTHS, 401, {"detail": [f"{KEY} is wrong"]})
    written += [error_of(url) for url in urls]
    monkeypatch.setenv("OPENAI_API_KEY", KEY.replace("-", "\n"))
    written.append(error_of(server.url))
    assert not [text for text in [*written, *capsys.readouterr()] if "secret" in text]


@pytest.mark.parametrize("listing", [(200, {"data": [{"id": "a"}, {"id": "b"}]}), failure(404), (200, "<html>")])
def test_the_model_must_be_named_unless_there_is_one(server, photos, listing):
    server.listing = listing
    with pytest.raises(UserError, match="Name one with --served-model"):
        cli("ask", server.url, "Wide?")
    cli("ask", server.url, "--served-model", "b", "--image", photos / "40.png", "Wide?")
    assert server.requests[0]["model"] == "b"


@pytest.mark.parametrize(
    "command, cause",
    [
        ("ask URL --max-pixels 9 --boldness 1 Hello", "--max-pixels, --boldness cannot go with a URL"),
        ("ask URL --temperature 1 Hello", "greedily"),
        ("ask http://127.0.0.1:port Hello", "must look like"),
        ("ask runs/export --served-model a Hello", "goes with a server's URL"),
        ("eval URL --tasks chartqa --out OUT", "scored on --data"),
        ("compare URL --out OUT", "vlm-merger eval URL"),
        ("export URL --out OUT", "Only `ask` and `eval`"),
    ],
)
def test_what_a_server_cannot_do_is_refused(server, tmp_path, command, cause):
    with pytest.raises(UserError, match=cause):
        cli(*command.replace("URL", server.url).replace("OUT", str(tmp_path / "out.json")).split())
    assert not server.requests


def test_pictures_arrive_as_a_viewer_shows_them(server, tmp_path):
    picture, exif = noise(48, 32), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    picture.save(tmp_path / "1 turned.png", exif=exif)
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(tmp_path / "2 clear.png")
    picture.save(tmp_path / "3 pages.tif", save_all=True, append_images=[noise(20, 20)])
    (tmp_path / "4 cut.png").write_bytes((tmp_path / "1 turned.png").read_bytes()[:-900])
    rows = vlm_merger.load(server.url).ask_each("Wide?", tmp_path, batch_size=1)
    sent = [Image.open(io.BytesIO(file)) for request in server.requests for file in files_in(request)]
    shown = picture.rotate(-90, expand=True), Image.new("RGB", (8, 8), "white"), picture, noise(20, 20)
    assert [image.tobytes() for image in sent] == [image.tobytes() for image in shown]
    assert "4 cut.png" in rows[3]["error"]


def test_videos_arrive_whole_and_segments_and_frames_without_loss(server, tmp_path):
    write_clip(clip := tmp_path / "clip.mp4", frames=30, fps=10)
    stills = [noise(33, 21, seed) for seed in range(3)]
    for number, still in enumerate(stills):
        still.save(tmp_path / f"{number}.png")
    videos = [
        {"video": "clip.mp4"},
        {"video": "clip.mp4", "video_start": 1, "video_end": 1.5},
        {"video": ["0.png", "1.png", "2.png"]},
    ]
    rows = [chat([{"type": "video", **video}, {"type": "text", "text": "What?"}], "This.") for video in videos]
    data = vlm_merger.prepare(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "set")
    server.reply = lambda request: completion("This.")
    assert vlm_merger.evaluate(server.url, data, batch_size=1).accuracy == 1

    whole, *others = (files_in(request)[0] for request in server.requests)
    segment, listed = (list(av.open(io.BytesIO(file)).decode(video=0)) for file in others)
    assert whole == clip.read_bytes()
    assert [frame_number(frame.to_ndarray(format="rgb24")) for frame in segment] == list(range(10, 16))
    assert [frame.to_image().tobytes() for frame in listed] == [still.tobytes() for still in stills]
    assert [frame.time for frame in listed] == [0, 0.5, 1]
