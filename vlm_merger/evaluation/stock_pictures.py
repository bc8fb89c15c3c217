"""Picture files as transformers' own processors read them, which is how a stock model is served."""

from contextlib import suppress

from PIL import Image

from vlm_merger.data.media_files import Roots, blaming
from vlm_merger.data.sample import BadRow, Sample
from vlm_merger.model.pictures import open_picture, viewable
from vlm_merger.support.terminal import say_once

NOTICE = (
    "A picture is transparent or has 16 bits, which this model's stock processor misreads. It gets the same pixels "
    "here as when it is served. `vlm-merger export MODEL --layout code` gives it a processor that reads them."
)


def flattened(image: Image.Image) -> Image.Image | None:
    """With its transparency dropped and its values clipped at 255. None where a viewer shows just that."""
    if not image.has_transparency_data and not image.mode.startswith(("I", "F")):
        return None
    flat = image.convert("RGBA").convert("RGB")
    flat.info.pop("transparency", None)
    flat = viewable(flat)
    return None if flat.tobytes() == viewable(image).tobytes() else flat


def as_stock_shows(image: Image.Image) -> Image.Image:
    flat = flattened(image)
    if flat is None:
        return viewable(image)
    say_once(NOTICE)
    return flat


def stock_misreads(sample: Sample, roots: Roots) -> bool:
    """Whether any of its pictures reaches a stock model otherwise than a viewer shows it."""
    for media in sample.media:
        place = media.places[0]
        if media.kind == "image":
            with suppress(BadRow), blaming(place), open_picture(roots.open(place)) as image:
                if flattened(image) is not None:
                    return True
    return False
