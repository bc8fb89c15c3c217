"""Stock models with a setting of the kind that a sweep finds."""

from pathlib import Path

from tests.helpers import noise, write_clip
from tests.serving.models import roughen, source
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.evaluation.answering import Answerer, question_about

SETTINGS = {
    "qwen pictures": ("qwen3_vl", "image", {"max_pixels": 12 * 1024}),
    "qwen frames": ("qwen3_vl", "video", {"max_frames": 2, "max_frame_pixels": 6 * 1024}),
    "qwen rate": ("qwen3_vl", "video", {"fps": 1.0}),
    "idefics3 pictures": ("idefics3", "image", {"max_pixels": 64**2}),
    "smolvlm pictures": ("smolvlm", "image", {"max_pixels": 64**2}),
    "smolvlm frames": ("smolvlm", "video", {"max_frames": 2}),
    "smolvlm rate": ("smolvlm", "video", {"fps": 0.5}),
}


def case_of(name, folder):
    """The model at its setting, the media, their file, and the prompts at that setting and without it."""
    family, kind, changes = SETTINGS[name]
    model = str(roughen(Path(source(family, folder))))
    file = folder / ("a.png" if kind == "image" else "a.mp4")
    if kind == "image":
        noise(320, 256).save(file)
    else:
        write_clip(file, frames=60, width=192, height=128)
    full = Answerer(ModelSource(model))
    sample = question_about("What is this?", **{f"{kind}s": [file]})
    return full.at(**changes), sample.media, file, full.at(**changes).encode(sample), full.encode(sample)
