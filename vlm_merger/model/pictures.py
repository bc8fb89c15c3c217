"""A picture file or a PDF as a viewer shows it: each page upright, in RGB, with transparency over white."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from itertools import islice
from numbers import Real
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageSequence, UnidentifiedImageError

from .errors import UserError

TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)
MOST_STRETCH = 4  # resolutions that differ by more are a mistake in the file

PDF_SCALE = 2.0  # pixels to a point, which is 144 to the inch
PDF_LONGEST_SIDE = 5_000  # pixels
PDF_LOCK = threading.Lock()  # PDFium must not be called from two threads at once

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


# Showing an opened picture.


def orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # The base method reads only the header; PNG's own would decode the picture.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except Exception:  # a damaged EXIF block raises nearly anything, and the pixels are whole all the same
        return 1


def stretched_size(image: Image.Image) -> tuple[int, int]:
    """Width and height in square pixels. A fax has twice as many dots to the inch across as down."""
    tags = getattr(image, "tag_v2", {})
    across = tags.get(ExifTags.Base.XResolution)
    down = tags.get(ExifTags.Base.YResolution)
    if not isinstance(across, Real) or not isinstance(down, Real) or not across or not down:
        return image.size
    ratio = float(across) / float(down)
    if not 1 / MOST_STRETCH <= ratio <= MOST_STRETCH:
        return image.size
    if tags.get(ExifTags.Base.Orientation) in SIDEWAYS:
        ratio = 1 / ratio
    return round(image.width / min(ratio, 1)), round(image.height * max(ratio, 1))


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Height and width, from the header alone."""
    width, height = stretched_size(image)
    return (width, height) if orientation(image) in SIDEWAYS else (height, width)


def viewable(image: Image.Image) -> Image.Image:
    turn = TURNS.get(orientation(image))
    size = stretched_size(image)
    stretched = size != image.size
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if stretched:
        image = image.resize(size)
    if turn is not None:
        image = image.transpose(turn)
    image.info = {}  # or a second call would turn it again
    image._exif = None
    return image


def eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    brightest = values.max() / (2 if image.mode == "F" else 1)  # filters leave floats somewhat above white
    white = 65535 if image.mode.startswith("I;16") else next((top for top in (1, 255) if brightest <= top), 65535)
    grey = (values / white * 255).round().clip(0, 255)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey.astype(np.uint8))


# PDFs.


@contextmanager
def open_pdf(content: IO[bytes]) -> Iterator[Any]:
    try:  # transformers demands every other import of an export's code in advance
        import pypdfium2
    except ImportError as error:
        raise ImportError("Reading a PDF needs pypdfium2: pip install pypdfium2") from error
    content.seek(max(0, content.seek(0, os.SEEK_END) - 2**16))
    if b"%%EOF" not in content.read():  # PDFium would show the lost pages blank
        raise UserError("it is a PDF that is cut short")
    with PDF_LOCK:
        try:
            with closing(pypdfium2.PdfDocument(content)) as document:
                document.init_forms()  # or what was typed into a form is not drawn
                yield document
        except pypdfium2.PdfiumError as error:
            if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
                raise UserError("it is a PDF that needs a password. Save a copy without one") from None
            raise UserError(f"it is a damaged PDF: {error}") from None


def scale_of(page: Any) -> float:
    """Pixels to a point. A scan, which is one picture that fills the page, keeps its own resolution."""
    scale = PDF_SCALE
    width, height = page.get_size()
    objects = list(islice(page.get_objects(max_depth=1), 2))
    if len(objects) == 1 and hasattr(objects[0], "get_px_size"):
        left, bottom, right, top = objects[0].get_bounds()
        area = (right - left) * (top - bottom)
        if area > 0.9 * width * height:
            scale = math.sqrt(math.prod(objects[0].get_px_size()) / area)
    return min(scale, PDF_LONGEST_SIDE / max(width, height)) * (1 - 1e-6)  # since the sides are rounded up


def page_size(page: Any) -> tuple[int, int]:
    """Height and width in pixels, after the page's own rotation."""
    scale = scale_of(page)
    width, height = page.get_size()
    return math.ceil(height * scale), math.ceil(width * scale)


def rendered(page: Any) -> Image.Image:
    with closing(page.render(scale=scale_of(page))) as bitmap:
        return bitmap.to_pil().convert("RGB")


# Files and their pages.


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
        formats = known_formats()
        head = content.read(16)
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
