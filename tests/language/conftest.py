import pytest

from tests.helpers import cli
from vlm_merger.language.needles import essays


@pytest.fixture(scope="session")
def lm_settings(tmp_path_factory):
    """Overrides of lm/tiny for a short run on plain text and needles, whose sequences grow."""
    folder = tmp_path_factory.mktemp("text")
    (folder / "essays.txt").write_text("\n".join(essays(3, 0)))
    run = "steps=5 batch_size=3 length=96 ramp.start=40 ramp.share=0.5 needles.share=0.5 held_out=3 pack_tokens=100"
    small = "attention.block=8 attention.window=8 attention.top_k=2 model.width=32 model.head_width=8 model.kv_heads=2"
    return [f"data={folder / 'essays.txt'}", f"prepared={folder / 'tokens'}", *run.split(), *small.split()]


@pytest.fixture(scope="session")
def lm_run(lm_settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("lm") / "run"
    cli("lm", "train", "lm/tiny", *lm_settings, f"out={out}", "save_every=1", "keep=9", "validate_every=5")
    return out
