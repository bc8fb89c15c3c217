import pytest

import vlm_merger
from vlm_merger.training.config import load_config


@pytest.fixture
def stage(settings, tmp_path):
    """Trains in `tmp_path`, and returns the config."""

    def go(*changes, out="run", name="stage2"):
        overrides = [*settings, f"out={tmp_path / out}", *changes]
        vlm_merger.train(name, overrides)
        return load_config(name, overrides)

    return go


@pytest.fixture(scope="session")
def unbroken(settings, tmp_path_factory):
    """The folder of what `stage()` trains."""
    out = tmp_path_factory.mktemp("unbroken") / "run"
    vlm_merger.train("stage2", settings, out=out)
    return out
