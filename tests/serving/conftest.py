import numpy as np
import pytest
from PIL import Image, ImageChops

from tests.helpers import noise, page
from vlm_merger.data.synthetic.sets import write_video


@pytest.fixture(scope="session")
def repeating(tmp_path_factory):
    """The files of `models.REPEATING`. The pictures have one size, and so differ only in their plans."""
    folder = tmp_path_factory.mktemp("repeating")
    busy = page(200)
    busy.paste(noise(150, 100), (0, 60))
    static = Image.fromarray(np.random.RandomState(0).randint(0, 256, (192, 320, 3), dtype=np.uint8))
    for name, picture in {"page": page(), "busy": busy, "blank": Image.new("RGB", (320, 192), "white")}.items():
        picture.save(folder / f"{name}.png")
    static.save(folder / "noise.png")
    write_video(folder / "moving.mp4", [page(10 + 20 * n) for n in range(12)], fps=2)
    write_video(folder / "still.mp4", [busy] * 12, fps=2)
    write_video(folder / "noise.mp4", [ImageChops.offset(static, 7 * n) for n in range(12)], fps=2)
    write_video(folder / "frame.mp4", [page()], fps=2)
    return folder
