"""The pages of a picture file or a PDF. A file is known by its content, whatever its suffix."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import IO

from PIL import ExifTags, Image, ImageFile, ImageSequence, UnidentifiedImageError

from vlm_merger.errors import UserError

from .pdf import open_pdf, page_size, rendered
from .pictures import upright_size, viewable

File = str | IO[bytes]
Show = Callable[[Image.Image], Image.Image]  # turns an opened picture into RGB

MAX_PAGES = 1_024
MAX_PIXELS = 178_956_970  # Pillow's own limit
RUN_A_PROGRAM = {"EPS", "IPTC"}  # Pillow hands EPS to Ghostscript, also from inside an IPTC file
ONLY_RECOGNISED = {"BUFR", "GRIB", "HDF5", "MPEG", "WMF"}  # Pillow has no decoder for these
# In the other formats, further "frames" are layers, previews, depth maps or an icon's sizes.
PAGED = {"TIFF", "HEIF", "DCX", "MIC", "SPIDER", "IM"}
ANIMATED = {"GIF", "PNG", "WEBP", "AVIF", "FLI"}
THUMBNAIL_OR_MASK = 0b101  # bits of a TIFF page's NewSubfileType
START_CODE = b"\0\0\1"  # of a raw MPEG or H.26x stream, which can pass for TGA


@contextmanager
def opened(file: File) -> Iterator[IO[bytes]]:
    """At its start. Only a file that is opened here is closed."""
    if isinstance(file, str):
        with open(file, "rb") as content:
            yield content
    else:
        file.seek(0)
        yield file


@cache
def known_formats() -> list[str]:
    Image.init()
    try:  # an export works without it, and transformers demands every other import in advance
        import pillow_heif
    except ImportError:
        pass
    else:
        pillow_heif.register_heif_opener()
    names = [name for name in Image.ID if name not in RUN_A_PROGRAM | ONLY_RECOGNISED]
    # The commonest are tried first, and those that have no signature last.
    return sorted(names, key=lambda name: (name not in ("JPEG", "PNG"), Image.OPEN[name][1] is None))


@contextmanager
def open_picture(file: File) -> Iterator[Image.Image]:
    ImageFile.LOAD_TRUNCATED_IMAGES = False  # importing lmms-eval turns it on, and half a picture would pass for whole
    with opened(file) as content:
        formats, head = known_formats(), content.read(16)
        if head.startswith(START_CODE):
            formats = ["ICO"]
        elif not head.startswith(b"Image type:"):  # IM is deprecated, and Pillow warns whenever it tries it
            formats = [name for name in formats if name != "IM"]
        with Image.open(content, formats=formats) as image:
            yield image


def is_picture(file: File) -> bool:
    """Whether Pillow knows it, still or moving."""
    try:
        with open_picture(file):
            return True
    except UnidentifiedImageError:
        return False


def is_pdf(file: File) -> bool:
    with opened(file) as content:
        return content.read(64).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-")


def is_animation(image: Image.Image) -> bool:
    return image.format in ANIMATED and getattr(image, "is_animated", False)


def is_jpeg_stream(image: Image.Image) -> bool:
    """Motion JPEG is one JPEG after another, and Pillow would show the first alone."""
    if image.format != "JPEG" or "exif" in image.info:  # a camera's photo may end in its previews
        return False
    content = image.fp  # type: ignore[attr-defined]
    content.seek(0)
    return content.read(2**22).count(b"\xff\xd9\xff\xd8\xff") > 1


def turn_pages(image: Image.Image) -> Iterator[Image.Image]:
    """The same image, at each of its pages in turn."""
    found = False
    if image.format in PAGED and getattr(image, "is_animated", False):
        for page in ImageSequence.Iterator(image):
            if not getattr(page, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & THUMBNAIL_OR_MASK:
                found = True
                yield page
        image.seek(0)
    if not found:
        yield image


def page_sizes(file: File) -> list[tuple[int, int]] | None:
    """The height and width of each page, from the headers. None for what moves, or is unknown to Pillow."""
    if is_pdf(file):
        with opened(file) as content, open_pdf(content) as document:
            require_few(len(document))
            return [page_size(page) for page in document]
    try:
        with open_picture(file) as image:
            if is_animation(image) or is_jpeg_stream(image):
                return None
            sizes = [upright_size(page) for page in islice(turn_pages(image), MAX_PAGES + 1)]
    except UnidentifiedImageError:
        return None
    require_few(len(sizes))
    if any(height * width > MAX_PIXELS for height, width in sizes):
        raise Image.DecompressionBombError
    return sizes


def require_few(pages: int) -> None:
    if pages > MAX_PAGES:
        raise UserError(f"it has over {MAX_PAGES:,} pages, which is the limit")


def read_page(file: File, page: int = 0, show: Show = viewable) -> Image.Image:
    if is_pdf(file):
        with opened(file) as content, open_pdf(content) as document:
            return rendered(document[page])
    with open_picture(file) as image:
        found = next(islice(turn_pages(image), page, None), None)
        if found is None:
            raise UserError(f"it has no page {page + 1}")
        shown = show(found)
        return shown.copy() if shown is found else shown  # the file is about to close
