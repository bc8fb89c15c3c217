"""What all figures share. They are drawn without pyplot, and so need no display."""

import hashlib
import io
import re
import zlib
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
MARKERS = "osD^vP"
UNDATED: dict[str, dict[str, None]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
# Editors keep a figure's metadata, so the signature holds a hash of the rest. In a PNG, a CRC of four bytes follows.
SIGNED_HASH = re.compile(SIGNATURE.encode() + rb" ([0-9a-f]{16})(.{4})", re.DOTALL)


@contextmanager
def figure(width: float, height: float) -> Iterator[Figure]:
    """The style holds inside the block. The layout is fixed at its end, once for all formats."""
    with matplotlib.rc_context(STYLE):
        drawn = FigureCanvasAgg(Figure((width, height), layout="constrained")).figure
        yield drawn
        drawn.get_layout_engine().execute(drawn)  # type: ignore[union-attr]
    drawn.set_layout_engine(None)


def colour(number: int) -> Any:
    return COLOURS[number % len(COLOURS)]


def marker(number: int) -> str:
    return MARKERS[number % len(MARKERS)]


def short(name: str) -> str:
    """For a legend, which would hide a name that begins with an underscore."""
    return " " + (name if len(name) <= 36 else f"{name[:17]}…{name[-18:]}")


def hash_of(content: bytes) -> bytes:
    return hashlib.sha256(SIGNED_HASH.sub(b"", content)).hexdigest()[:16].encode()


def encoded(drawn: Figure, suffix: str) -> bytes:
    """The content of a signed file."""
    buffer = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        drawn.savefig(buffer, format=suffix[1:], metadata={"Creator": f"{SIGNATURE} {0:016}", **UNDATED[suffix]})
    content = buffer.getvalue()
    signature = SIGNATURE.encode() + b" " + hash_of(content)
    crc = zlib.crc32(b"tEXtCreator\0" + signature).to_bytes(4)
    return SIGNED_HASH.sub(lambda found: signature + (crc if suffix == ".png" else found[2]), content, count=1)


def is_unedited(path: Path) -> bool:
    """Whether a figure is ours, and as we wrote it. Earlier releases signed theirs without a hash."""
    content = path.read_bytes()
    found = SIGNED_HASH.search(content)
    return found[1] == hash_of(content) if found else is_signed(path)


def require_picture_file(path: Path) -> None:
    if path.suffix.lower() not in UNDATED:
        raise UserError(f"{path} must end in {', '.join(UNDATED)}.")
    require_our_file(path, is_unedited)


def save(drawn: Figure, path: Path) -> None:
    with claimed_file(path, is_unedited), atomic_file(path) as scratch:
        scratch.write_bytes(encoded(drawn, path.suffix.lower()))
