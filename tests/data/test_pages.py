"""Every page of a file reaches the model, whatever its format and its name."""

import base64
import io
import json
import tarfile
import wave

import av
import numpy as np
import pillow_heif
import pypdfium2
import pytest
from PIL import Image, TiffImagePlugin

from tests.helpers import chat, noise, prepared, write_clip, write_rows
from vlm_merger.data.media import Reader
from vlm_merger.data.probing import kind_of
from vlm_merger.data.sample import BadRow, Media

GREYS = [40, 120, 200]
SIZES = [(64, 96), (96, 64), (80, 80)]  # width and height


def write_pages(path, kind, sizes=SIZES, **options):
    pillow_heif.register_heif_opener()
    first, *others = (Image.new("RGB", size, (grey,) * 3) for size, grey in zip(sizes, GREYS, strict=False))
    first.save(path, kind, save_all=True, append_images=others, **options)
    return path


def pictures_in(path):
    reader = Reader()
    found = reader.contents(Media("image", [{"path": str(path)}]))
    pictures = [reader.decode(media, 1, np.array)[0][0] for media in found]
    assert [picture.shape for picture in pictures] == [(media.height, media.width, 3) for media in found]
    return pictures


@pytest.mark.parametrize("kind", ["TIFF", "PDF", "HEIF"])
def test_pages_become_pictures_in_their_place(tmp_path, kind):
    write_pages(tmp_path / "scan.dat", kind)
    noise().save(tmp_path / "a.png")
    rows = [chat("First <image> then <image>?", "Yes.", images=["scan.dat", "a.png"])]
    _, (row,) = prepared(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "data", check="decode")
    assert row.sample.turns[0].parts == ["First ", None, None, None, " then ", None, "?"]
    pages = row.sample.media[:3]
    assert [(media.width, media.height) for media in pages] == SIZES and len(
        {media.content_hash for media in pages}
    ) == 3
    assert [Reader(row.roots).decode(media, 1, np.mean)[0][0] for media in pages] == pytest.approx(GREYS, abs=3)
    assert Reader(row.roots).measure_sample(row.sample) == row.sample


def test_previews_and_icon_sizes_are_no_pages(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", True) as file:
        for side, subfile_type in ((16, 1), (64, 0), (16, 1)):
            noise(side, side).save(file, "TIFF", tiffinfo={254: subfile_type})
            file.newFrame()
    write_pages(tmp_path / "a.jpg", "MPO", [(64, 64), (16, 16)])
    noise(64, 64).save(tmp_path / "a.ico", sizes=[(16, 16), (64, 64)])
    pillow_heif.from_pillow(noise(64, 64)).save(tmp_path / "a.heic", thumbnails=[32])
    for path in tmp_path.iterdir():
        assert [picture.shape for picture in pictures_in(path)] == [(64, 64, 3)], path


def test_a_fax_has_its_true_shape(tmp_path):
    Image.new("1", (200, 100), 1).save(tmp_path / "fax.tif", dpi=(200, 100), compression="group4")
    assert pictures_in(tmp_path / "fax.tif")[0].shape == (200, 200, 3)


def test_a_pdf_page_is_turned_and_one_that_is_no_scan_has_144_dots_to_the_inch(tmp_path):
    noise(64, 96).save(tmp_path / "scan.pdf", resolution=300, quality=95)
    document = pypdfium2.PdfDocument(tmp_path / "scan.pdf")
    document[0].set_rotation(90)
    document.new_page(72, 36)
    document.save(tmp_path / "turned.pdf")
    turned, blank = pictures_in(tmp_path / "turned.pdf")
    assert np.abs(turned - np.rot90(noise(64, 96), -1).astype(float)).mean() < 8
    assert blank.shape == (72, 144, 3) and blank.min() == 255


def test_documents_that_cannot_be_read_are_refused_with_the_cause(tmp_path):
    whole = write_pages(tmp_path / "whole.pdf", "PDF").read_bytes()
    lock = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%b> /U <%b> >>\n/Root" % (b"ab" * 32, b"cd" * 32)
    dot = Image.new("1", (1, 1))
    dot.save(many := io.BytesIO(), "TIFF", save_all=True, append_images=[dot] * 3)
    document = pypdfium2.PdfDocument.new()
    for _ in range(1025):
        document.new_page(9, 9)
    document.save(book := io.BytesIO())
    for content, cause in [
        (whole[: len(whole) // 2], "cut short"),
        (b"%PDF-1.4\nnonsense\n%%EOF", "damaged PDF"),
        (whole.replace(b"/Root", lock), "needs a password"),
        (book.getvalue(), "over 1,024 pages"),
        (many.getvalue()[: len(many.getvalue()) * 5 // 8], ""),
    ]:
        (tmp_path / "bad").write_bytes(content)
        assert kind_of(tmp_path / "bad") == "image"
        with pytest.raises(BadRow, match=f"unreadable file: .*bad: .*{cause}"):
            pictures_in(tmp_path / "bad")


def test_pages_are_refused_where_one_picture_is_meant(tmp_path):
    write_pages(tmp_path / "a.tif", "TIFF")
    box = chat("<image>Where?", "<bbox>", images=["a.tif"], objects={"bbox": [[1, 1, 9, 9]]})
    rows = [box, chat("<video>What?", "This.", videos=[["a.tif"] * 2]), chat("<image>What?", "This.", images=["a.tif"])]
    report, _ = prepared(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "data")
    assert ["several pages" in entry["reason"] for entry in report["rejected"]] == [True, True]


@pytest.mark.parametrize("key", ["images", "videos"])
@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_is_a_video_with_its_own_delays(tmp_path, kind, key):
    write_pages(tmp_path / "a.bin", kind, [(64, 48)] * 3, duration=[200, 2800, 1000])
    assert kind_of(tmp_path / "a.bin") == "video"
    _, (row,) = prepared(write_rows(tmp_path / "r.jsonl", [chat("What?", "This.", **{key: ["a.bin"]})]), tmp_path / "d")
    (media,) = row.sample.media
    greys, times = Reader(row.roots).decode(media, 4, np.mean)
    assert media.kind == "video" and media.ends_at == pytest.approx(4)
    assert greys == pytest.approx([40, 120, 120, 200], abs=3) and times == pytest.approx([0, 0.2, 2.6, 3])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_broken_exif_block_costs_no_picture(tmp_path, kind):
    noise().save(tmp_path / "a", kind, exif=b"Exif\0\0" + b"nonsense" * 2, dpi=(300, 300))
    assert np.array_equal(pictures_in(tmp_path / "a")[0], Image.open(tmp_path / "a"))


@pytest.mark.parametrize("kind", ["QOI", "SGI", "DDS", "TGA", "dpx", "pam"])
def test_rarer_formats_of_pillow_and_of_ffmpeg(tmp_path, kind):
    if kind.isupper():
        noise().save(tmp_path / "a", kind)
    else:
        codec = av.CodecContext.create(kind, "w")
        codec.width, codec.height, codec.pix_fmt = *noise().size, "rgb24"
        (tmp_path / "a").write_bytes(bytes(codec.encode(av.VideoFrame.from_image(noise()))[0]))
    assert kind_of(tmp_path / "a") == "image" and np.array_equal(pictures_in(tmp_path / "a"), [noise()])


def test_what_is_neither_picture_nor_video(tmp_path):
    texts = {"a.txt": "Two kettles.\n" * 99, "a.csv": "P1,P2\n1,2\n", "a.jpg": json.dumps({"a": 1}), "empty.png": ""}
    texts |= {"a.eps": "%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n", "a.nfo": "Read me.\n"}
    texts |= {"list.mp4": "ffconcat version 1.0\nfile clip.ts\n"}
    texts |= {"list.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nclip.ts\n#EXT-X-ENDLIST\n"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    with wave.open(str(tmp_path / "sound.avi"), "w") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    with tarfile.open(tmp_path / "clips.tar", "w") as archive:
        archive.add(write_clip(tmp_path / "clip.ts"), "clip.ts")
    assert {path.name: kind for path in tmp_path.iterdir() if (kind := kind_of(path))} == {"clip.ts": "video"}


def test_frames_in_one_data_uri(tmp_path):
    frames = []
    for grey in GREYS:
        Image.new("L", (32, 32), grey).save(buffer := io.BytesIO(), "JPEG")
        frames.append(base64.b64encode(buffer.getvalue()).decode())
    video = {"type": "video_url", "video_url": {"url": "data:video/jpeg;base64," + ",".join(frames)}}
    rows = [chat([video, {"type": "text", "text": "What?"}], "Greys.")]
    _, (row,) = prepared(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "data")
    assert Reader().decode(row.sample.media[0], 8, np.mean) == (GREYS, [0, 0.5, 1])
