"""What all figures share. They are drawn without pyplot, and so need no display."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from vlm_merger.model.errors import UserError
from vlm_merger.support.files import atomic_file
from vlm_merger.support.ownership import SIGNATURE, claimed_file, is_signed, require_our_file

STYLE: Any = {
    "text.parse_math": False,  # users' names stay text
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "savefig.dpi": 130,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "",  # the same results give the same file
}
COLOURS = [*matplotlib.colormaps["tab10"].colors, *matplotlib.colormaps["tab20b"].colors[::4]]  # type: ignore[attr-defined]
UNDATED: dict[str, dict[str, None]] = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
FORMATS = (".png", ".svg", ".pdf")


@contextmanager
def figure(width: float, height: float) -> Iterator[Figure]:
    """Save it inside the block, where the style holds."""
    with matplotlib.rc_context(STYLE):
        yield FigureCanvasAgg(Figure((width, height), layout="constrained")).figure


def encoded(drawn: Figure, suffix: str) -> bytes:
    metadata = {"Creator": SIGNATURE, **UNDATED.get(suffix, {})}
    drawn.savefig(buffer := io.BytesIO(), format=suffix[1:], metadata=metadata)
    return buffer.getvalue()


def require_picture_file(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise UserError(f"{path} must end in {', '.join(FORMATS)}.")
    require_our_file(path, is_signed)


def save(drawn: Figure, path: Path) -> None:
    with claimed_file(path, is_signed), atomic_file(path) as scratch:
        scratch.write_bytes(encoded(drawn, path.suffix.lower()))
