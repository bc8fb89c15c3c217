import pytest

from vlm_merger.training.config import load_config
from vlm_merger.training.train import train


@pytest.fixture
def stage(settings, tmp_path):
    def go(*changes, out="run", name="stage2"):
        train(config := load_config(name, [*settings, f"out={tmp_path / out}", *changes]))
        return config

    return go
