"""A picture file as a viewer shows it: upright, in RGB, with transparency over white."""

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


def orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    # The base method reads only the header; PNG's own would decode the picture.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Height and width, from the header alone."""
    return (image.width, image.height) if orientation(image) in (5, 6, 7, 8) else (image.height, image.width)


def viewable(image: Image.Image) -> Image.Image:
    turn = TURNS.get(orientation(image))
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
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
