import struct
import threading
from importlib.util import find_spec

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.helpers import SAMPLES, frame_number, needs_samples, noise, numbered_frame, write_clip
from vlm_merger.data import media as reading
from vlm_merger.data.media import Reader
from vlm_merger.data.sample import BadRow, Media
from vlm_merger.evaluation.answering import question_about
from vlm_merger.model.pictures import viewable
from vlm_merger.model.sizing import spread
from vlm_merger.model.video import Video


def read(path, kind="video", count=1, **settings):
    reader = Reader(**settings)
    media = reader.measure(Media(kind, [{"path": str(path)}]))
    frames, times = reader.decode(media, count, lambda frame: frame)
    assert frames[0].shape == (media.height, media.width, 3)
    return media, frames, times


def seen(path):
    return read(path, "image")[1][0].astype(float)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    noise().save(path := tmp_path / f"a.{suffix}", exif=exif)
    noise().save(tmp_path / "reference.png", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "reference.png")))
    assert np.abs(seen(path) - expected).mean() < 8
    assert np.array_equal(viewable(viewable(Image.open(path))), seen(path))


def test_modes_look_as_in_a_viewer(tmp_path):
    grey = np.asarray(noise().convert("L"))
    clear = noise().convert("RGBA")
    clear.putalpha(0)
    cases = {
        "gif.jpg": (noise().convert("P", palette=Image.Palette.ADAPTIVE), "GIF", noise()),
        "cmyk.jpg": (noise().convert("CMYK"), "JPEG", noise()),
        "grey.png": (Image.fromarray(grey), "PNG", grey[..., None]),
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), "PNG", grey[..., None]),
        "float.tif": (Image.fromarray(grey.astype(np.float32) / 255), "TIFF", grey[..., None]),
        "clear.png": (clear, "PNG", 255),
        "grey-clear.png": (clear.convert("LA"), "PNG", 255),
    }
    for name, (image, kind, expected) in cases.items():
        image.save(tmp_path / name, kind)
        assert np.abs(seen(tmp_path / name) - np.asarray(expected)).mean() < 8, name


@needs_samples
def test_real_pictures():
    pictures = {path.name: seen(path) for path in SAMPLES.glob("[ep]*/*") if path.suffix != ".txt"}
    assert len(pictures) > 20
    pairs = [("hopper.png", f"hopper{end}") for end in (".bmp", ".gif", ".jpg", ".tif", ".webp")]
    pairs += [("Landscape_1.jpg", "Landscape_6.jpg"), ("hopper_orientation_6.jpg", "hopper_orientation_6.webp")]
    for first, second in pairs:
        assert np.abs(pictures[first] - pictures[second]).mean() < 10, second


CLIPS = {
    "h264.mp4": ("libx264", {"g": "12", "bf": "3", "sc_threshold": "0"}),
    "open-gop.mp4": ("libx264", {"x264-params": "keyint=12:open-gop=1:scenecut=0:b-adapt=0"}),
    "h264.mkv": ("libx264", {"g": "12"}),
    "h264.ts": ("libx264", {"g": "12"}),
    "h264.avi": ("libx264", {"g": "12"}),
    "raw.h264": ("libx264", {"g": "12"}),
    "hevc.mp4": ("libx265", {"x265-params": "keyint=12:log-level=none"}),
    "vp9.webm": ("libvpx-vp9", {"g": "12", "cpu-used": "8"}),
    "av1.mp4": ("libsvtav1", {"g": "12", "preset": "12"}),
    "mpeg4.avi": ("mpeg4", {"g": "12", "bf": "2"}),
}


@pytest.mark.parametrize("name", CLIPS)
def test_the_right_frames_at_their_true_times(tmp_path, name):
    path = write_clip(tmp_path / name, 75, 25, codec=CLIPS[name][0], options=CLIPS[name][1])
    for count in (2, 7, 30, 75):
        media, frames, times = read(path, count=count)
        assert media.frames == 75 and [frame_number(frame) for frame in frames] == spread(75, count)
        assert times == pytest.approx([index / 25 for index in spread(75, count)], abs=2e-3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate(tmp_path, name):
    milliseconds = [500, 540, 580, 620, 3000, 3100, 9000]
    _, frames, times = read(write_clip(tmp_path / name, 7, milliseconds=milliseconds), count=4)
    assert [frame_number(frame) for frame in frames] == [0, 5, 5, 6]
    assert times == pytest.approx([0, 2.6, 5.7, 8.5], abs=0.1)


def test_a_clip_filmed_upright_on_a_phone(tmp_path):
    data = bytearray(write_clip(path := tmp_path / "a.mp4").read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 36] = struct.pack(
        ">9i", 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30
    )  # a quarter turn clockwise
    path.write_bytes(data)
    media, frames, _ = read(path, count=2)
    assert (media.height, media.width) == (128, 64)
    assert np.abs(frames[1] - np.rot90(numbered_frame(19, 128, 64), -1).astype(float)).mean() < 5


@pytest.mark.skipif(not find_spec("decord"), reason="decord is not installed")
def test_decord_agrees_on_h264(tmp_path):
    path = write_clip(tmp_path / "a.mp4", 90, 30, options={"g": "20"})
    (_, frames, times), (_, others, other_times) = (read(path, count=16, backend=name) for name in ("pyav", "decord"))
    assert np.abs(np.array(frames, float) - others).max() <= 3 and times == pytest.approx(other_times, abs=1e-3)


def test_a_header_that_claims_too_many_frames(tmp_path):
    path = tmp_path / "a.mp4"
    source = write_clip(tmp_path / "whole.mp4", 60, options={"bf": "0"})
    with av.open(str(source)) as whole, av.open(str(path), "w", options={"movflags": "faststart"}) as copy:
        stream = copy.add_stream_from_template(whole.streams.video[0])
        for packet in list(whole.demux())[:-1]:
            packet.stream = stream
            copy.mux(packet)
    data = path.read_bytes()
    path.write_bytes(data[: (data.index(b"mdat") + 3 * len(data)) // 4])
    with pytest.raises(BadRow, match="cut short"):
        read(path)
    # A set of format 1 may still hold it.
    media = Media("video", [{"path": str(path)}], height=64, width=128, frames=60, fps=10)
    frames, times = Reader().decode(media, 8, lambda frame: frame)
    numbers = [frame_number(frame) for frame in frames]
    assert 8 <= numbers[-1] < 59 and times == pytest.approx([number / 10 for number in numbers])


def test_a_decoder_that_hangs_is_abandoned(media, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(reading, "open_footage", lambda file: release.wait(30))
    with pytest.raises(BadRow, match=r"clip.mp4: decoding took over 0.5 seconds"):
        read(media / "clip.mp4", timeout=0.5)
    release.set()


def test_what_is_no_video_is_named(media, tmp_path):
    (tmp_path / "text.mp4").write_text("not a video")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile clip.mp4\n")  # would open another file
    write_clip(tmp_path / "clip.mp4")
    for name in ("text.mp4", "list.mp4"):
        with pytest.raises(BadRow, match=f"unreadable file: .*{name}"):
            read(tmp_path / name)


def test_a_folder_of_frames(tmp_path):
    for number in range(12):
        Image.fromarray(numbered_frame(number, 128, 64)).save(tmp_path / f"frame{number}.png")
    (tmp_path / "._frame0.png").write_text("macOS leaves these")
    (media,) = question_about("?", videos=[tmp_path]).media
    frames, times = Reader().decode(media, 4, frame_number)
    assert frames == [0, 4, 7, 11] and times == [0, 2, 3.5, 5.5]


@needs_samples
def test_seeking_equals_decoding_everything_on_real_clips():
    for path in [*SAMPLES.glob("**/*.mp4"), *SAMPLES.glob("**/*.avi")]:
        video = Video(str(path))
        indices = spread(len(video.times), 9)
        with av.open(str(path)) as container:
            plain = [f.to_ndarray(format="rgb24") for n, f in enumerate(container.decode(video=0)) if n in indices]
        assert np.array_equal(list(video.frames(indices)), plain), path
