import pytest

from tests.helpers import noise


@pytest.fixture
def folder(tmp_path):
    """With the picture a.png."""
    (tmp_path / "in").mkdir()
    noise().save(tmp_path / "in/a.png")
    return tmp_path / "in"
