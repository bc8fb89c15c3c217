"""A PDF's pages as pictures, through pypdfium2."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import IO, Any

from PIL import Image

from vlm_merger.errors import UserError

SCALE = 2.0  # pixels to a point, which is 144 to the inch
LONGEST_SIDE = 5_000  # pixels
ONE_AT_A_TIME = threading.Lock()  # PDFium must not be called from two threads at once


@contextmanager
def open_pdf(content: IO[bytes]) -> Iterator[Any]:
    try:  # transformers demands every other import of an export's code in advance
        import pypdfium2
    except ImportError as error:
        raise ImportError("Reading a PDF needs pypdfium2: pip install pypdfium2") from error
    content.seek(max(0, content.seek(0, os.SEEK_END) - 2**16))
    if b"%%EOF" not in content.read():  # PDFium would show the lost pages blank
        raise UserError("it is a PDF that is cut short")
    with ONE_AT_A_TIME:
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
    scale, (width, height) = SCALE, page.get_size()
    objects = list(islice(page.get_objects(max_depth=1), 2))
    if len(objects) == 1 and hasattr(objects[0], "get_px_size"):
        left, bottom, right, top = objects[0].get_bounds()
        area = (right - left) * (top - bottom)
        if area > 0.9 * width * height:
            scale = math.sqrt(math.prod(objects[0].get_px_size()) / area)
    return min(scale, LONGEST_SIDE / max(width, height)) * (1 - 1e-6)  # since the sides are rounded up


def page_size(page: Any) -> tuple[int, int]:
    """Height and width in pixels, after the page's own rotation."""
    scale, (width, height) = scale_of(page), page.get_size()
    return math.ceil(height * scale), math.ceil(width * scale)


def rendered(page: Any) -> Image.Image:
    with closing(page.render(scale=scale_of(page))) as bitmap:
        return bitmap.to_pil().convert("RGB")
