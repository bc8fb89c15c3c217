import io
import struct
import threading
from bisect import bisect_right
from fractions import Fraction
from importlib.util import find_spec

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.helpers import SAMPLES, frame_number, needs_samples, noise, numbered_frame, write_clip
from vlm_merger.data import media as reading
from vlm_merger.data.media import Reader
from vlm_merger.data.probing import kind_of
from vlm_merger.data.sample import BadRow, Media
from vlm_merger.evaluation.answering import question_about
from vlm_merger.model.pictures import viewable
from vlm_merger.model.sizing import spread
from vlm_merger.model.video import Video


def read(path, kind="video", count=1, **settings):
    reader = Reader(**settings)
    (media,) = reader.contents(Media(kind, [{"path": str(path)}]))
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


def test_frames_that_come_after_the_length_in_the_header_count(tmp_path):
    path = write_clip(tmp_path / "a.mp4", 8, milliseconds=[0, 100, 200, 300, 400, 500, 3000, 6000])
    assert read(path, count=4)[0].ends_at == pytest.approx(6, abs=0.2)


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


def test_a_picture_in_memory():
    (media,) = question_about("?", images=[noise()]).media
    assert np.array_equal(Reader().decode(media, 1, np.array)[0], [noise()])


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


@pytest.mark.parametrize("name, codec", [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.webm", "libvpx")])
def test_a_screen_recording_is_read_by_time(tmp_path, name, codec):
    milliseconds = [*range(0, 2000, 40), *range(5000, 30_001, 5000)]
    path = write_clip(tmp_path / name, len(milliseconds), 25, codec=codec, milliseconds=milliseconds)
    media, frames, times = read(path, count=30)
    assert media.ends_at == pytest.approx(30, abs=0.1) and 0 < np.diff(times).min() <= np.diff(times).max() < 2.1
    assert list(map(frame_number, frames)) == [bisect_right(milliseconds, 1000 * time + 1) - 1 for time in times]
    assert set(range(50, 56)) <= set(map(frame_number, frames))
    for start, end, numbers in [(10, 20, {51, 52, 53}), (12, 18, {51, 52}), (11, 13, {51})]:
        (segment,) = Reader().contents(Media("video", media.places, start=start, end=end))
        seen, times = Reader().decode(segment, 8, frame_number)
        assert set(seen) == numbers and times[0] == start and times[-1] <= end
    with pytest.raises(BadRow, match=r"no frame from 40 s to the end. Its last is at 30 s"):
        Reader().contents(Media("video", media.places, start=40))


def test_a_segment_of_evenly_spaced_slides_begins_with_the_one_on_screen(tmp_path):
    path = write_clip(tmp_path / "a.mkv", 6, milliseconds=list(range(0, 30_000, 5000)))
    (segment,) = Reader().contents(Media("video", [{"path": str(path)}], start=7, end=16))
    assert Reader().decode(segment, 8, frame_number) == ([1, 2, 3], [7, 10, 15])


@pytest.mark.parametrize(
    "matrix, turn",
    [
        ((1, 0, 0, 1), lambda x: x),
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda x: np.rot90(x, 2)),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda x: x.swapaxes(0, 1)),
    ],
)
def test_wide_pixels_turns_and_mirrors(tmp_path, matrix, turn):
    shown = noise(128, 64)
    with av.open(str(path := tmp_path / "a.mp4"), "w") as file:
        stream = file.add_stream("libx264", rate=5, options={"crf": "5"})
        stream.width, stream.height, stream.codec_context.sample_aspect_ratio = 96, 64, Fraction(4, 3)
        for _ in range(2):
            file.mux(stream.encode(av.VideoFrame.from_image(shown.resize((96, 64)))))
        file.mux(stream.encode())
    data, (a, b, c, d) = bytearray(path.read_bytes()), (value << 16 for value in matrix)
    struct.pack_into(">9i", data, data.index(b"tkhd") + 44, a, b, 0, c, d, 0, 0, 0, 1 << 30)
    path.write_bytes(data)
    for backend in ["pyav", "decord"] if find_spec("decord") else ["pyav"]:
        assert np.abs(read(path, backend=backend)[1][0] - turn(np.asarray(shown, float))).mean() < 8


@pytest.mark.parametrize("suffix", ["mkv", "ts", "mp4", "h264"])
@pytest.mark.parametrize("clip", ["h264.mp4", "open-gop.mp4"])
def test_a_recording_that_begins_between_keyframes(tmp_path, clip, suffix):
    source = write_clip(tmp_path / "whole.ts", 48, options=CLIPS[clip][1])
    with av.open(str(source)) as whole, av.open(str(path := tmp_path / f"a.{suffix}"), "w") as copy:
        stream = copy.add_stream_from_template(whole.streams.video[0])
        for packet in [packet for packet in whole.demux(video=0) if packet.size][5:]:
            packet.stream = stream
            copy.mux(packet)
    media, frames, _ = read(path, count=6)
    assert media.frames == 36 and list(map(frame_number, frames)) == [12, 19, 26, 33, 40, 47]


@pytest.mark.parametrize(
    "name, codec",
    [("a.mxf", "mpeg2video"), ("a.nut", "ffv1"), ("a.rm", "rv20"), ("a.mpg", "mpeg2video"), ("a.wmv", "wmv2")],
)
def test_any_container_under_any_name(tmp_path, name, codec):
    path = write_clip(tmp_path / name, 30, 25, codec=codec).rename(tmp_path / "a.jpg")
    media, frames, _ = read(path, "image", count=5)
    assert kind_of(path) == media.kind == "video" and list(map(frame_number, frames)) == spread(30, 5)


def test_motion_jpeg_is_a_video(tmp_path):
    with (tmp_path / "camera").open("wb") as file:
        for number in range(5):
            Image.fromarray(numbered_frame(number, 128, 64)).save(buffer := io.BytesIO(), "JPEG")
            file.write(buffer.getvalue())
    assert kind_of(tmp_path / "camera") == "video"
    assert list(map(frame_number, read(tmp_path / "camera", count=5)[1])) == [0, 1, 2, 3, 4]
