"""A picture file as a viewer shows it: upright, in RGB, with transparency over white."""

from numbers import Real

import numpy as np
from PIL import ExifTags, Image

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
    across, down = tags.get(ExifTags.Base.XResolution), tags.get(ExifTags.Base.YResolution)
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
    turn, size = TURNS.get(orientation(image)), stretched_size(image)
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
    image.info, image._exif = {}, None  # or a second call would turn it again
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
