"""Media inside zip, tar, parquet and Arrow files, read where they lie. Nothing is ever extracted."""

import os
import posixpath
import shlex
import struct
import tarfile
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

import pyarrow as pa
import pyarrow.parquet as pq

from vlm_merger.data import limits
from vlm_merger.data.sample import BadRow, Place
from vlm_merger.model.errors import UserError
from vlm_merger.support.files import stamp

COMPRESSED_TARS = (".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst")
DECOMPRESSORS = {".gz": "gunzip", ".xz": "unxz", ".bz2": "bunzip2", ".zst": "unzstd"}
ZIP_ENCRYPTED, ZIP_UTF8 = 0x1, 0x800  # a member's flags
PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"  # their first bytes
BATCH_ROWS = 32  # of a table, held at a time

Member = tuple[str, int, int, int | None]  # archive, offset, size, and the zip method if it is a zip


def unpack_advice(path: Path) -> str:
    name, folder = shlex.quote(str(path)), shlex.quote(str(path.parent))
    if path.name.endswith(COMPRESSED_TARS):
        command = f"tar -xf {name} -C {folder}"
    elif path.with_suffix(".z01").exists():
        command = f"zip -s 0 {name} --out joined.zip && unzip joined.zip -d {folder}"
    elif path.suffix in DECOMPRESSORS:
        command = f"{DECOMPRESSORS[path.suffix]} {name}"
    else:
        command = f"unzip {name} -d {folder}"
    return f"{path.name} cannot be read in place. Unpack it: {command}"


def archives_in(root: Path) -> list[Path]:
    """The root itself if it is an archive, or else those at its top."""
    if root.is_file():
        return [root]
    return sorted(root / name for name in os.listdir(root) if name.lower().endswith((".zip", ".tar", *COMPRESSED_TARS)))


def members_of(path: Path) -> Iterator[tuple[str, Member]]:
    if path.name.endswith(COMPRESSED_TARS) or path.with_suffix(".z01").exists():
        raise UserError(unpack_advice(path))
    try:
        if path.suffix.lower() == ".zip":
            yield from zip_members(path)
        else:
            with tarfile.open(path, "r:") as tarred:
                yield from ((m.name, (path.name, m.offset_data, m.size, None)) for m in tarred if m.isreg())
    except (zipfile.BadZipFile, tarfile.TarError) as error:
        raise UserError(f"{path.name} is damaged or cut short ({error}). Download it again.") from None


def zip_members(path: Path) -> Iterator[tuple[str, Member]]:
    archive = path.name
    with zipfile.ZipFile(path) as zipped:
        for info in zipped.infolist():
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.flag_bits & ZIP_ENCRYPTED:
                raise UserError(unpack_advice(path))
            # Unix zip writes UTF-8 names without saying so, and zipfile then reads them as cp437.
            name = info.filename if info.flag_bits & ZIP_UTF8 else os.fsdecode(info.orig_filename.encode("cp437"))
            # So that `read_member` refuses one that is over the limit without unpacking it.
            size = info.file_size if info.file_size > limits.MAX_BYTES else info.compress_size
            if not info.is_dir():
                yield name, (archive, info.header_offset, size, info.compress_type)


class Archives:
    """The members of a media root's archives, by the path that they would have if unpacked."""

    def __init__(self, root: Path) -> None:
        self.members: dict[str, dict[str, Member]] = {}  # by the archive's stem
        self.advice: list[str] = []  # for those that cannot be read in place
        for path in archives_in(root):
            try:
                self.members[path.stem] = {
                    normalize("NFC", posixpath.normpath(name)): member for name, member in members_of(path)
                }
            except UserError as error:
                self.advice.append(str(error))

    def spellings(self, path: str) -> Iterator[tuple[str, str]]:
        """(archive, name): an archive is unpacked into a folder of its own name or beside itself, or is that folder."""
        path = normalize("NFC", path)
        first, _, rest = path.partition("/")
        if first in self.members:
            yield first, rest
        for stem in self.members:
            yield stem, path
            yield stem, f"{stem}/{path}"

    def find(self, path: str) -> Place | None:
        found = {stem: self.members[stem][name] for stem, name in self.spellings(path) if name in self.members[stem]}
        if len(found) > 1:
            raise BadRow("ambiguous file", f"{path} is in the archives {', '.join(found)}; make one the media root")
        return place_of(path, *found.values()) if found else None

    @cached_property
    def sorted_names(self) -> dict[str, list[str]]:
        return {stem: sorted(members) for stem, members in self.members.items()}

    def folder(self, path: str) -> list[Place]:
        """The members below a path, up to one more than a video may have as frames."""
        for stem, name in self.spellings(path):
            names = self.sorted_names[stem]
            start, stop = bisect_left(names, f"{name}/"), bisect_left(names, f"{name}0")  # 0 sorts right after /
            inside = names[start : min(stop, start + limits.MAX_STILLS + 1)]
            if inside:
                return [place_of(name, self.members[stem][name]) for name in inside]
        return []


def place_of(path: str, member: Member) -> Place:
    archive, offset, size, method = member
    return {"path": path, "archive": archive, "offset": offset, "size": size, "zip": method}


def read_member(archive: Path, place: Place) -> bytes:
    if place["size"] > limits.MAX_BYTES:
        raise UserError(f"it is over {limits.MAX_BYTES:,} bytes. Unpack {archive.name}")
    with archive.open("rb") as file:
        file.seek(place["offset"])
        if place.get("zip") is not None:
            signature, name_length, extra_length = struct.unpack("<4s22xHH", file.read(30))
            if signature != b"PK\x03\x04":
                raise UserError(f"{archive.name} has changed since it was prepared")
            file.seek(name_length + extra_length, os.SEEK_CUR)
        data = file.read(place["size"])
    if place.get("zip") == zipfile.ZIP_DEFLATED:
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, limits.MAX_BYTES + 1)
        if len(data) > limits.MAX_BYTES:
            raise UserError(f"it unpacks to over {limits.MAX_BYTES:,} bytes")
    return data


@lru_cache(maxsize=4)
def arrow_batches(path: Path, stamped: object) -> list[Any]:
    """Memory-mapped, so this reads no pictures."""
    source = pa.memory_map(str(path))
    opener = pa.ipc.open_file if source.read_at(len(ARROW_FILE), 0) == ARROW_FILE else pa.ipc.open_stream
    return opener(source).read_all().to_batches()


def row_groups(path: Path, columns: list[str] | None = None, only: int | None = None) -> Iterator[Iterator[Any]]:
    """A parquet or Arrow file's row groups, or only one, each as small record batches."""
    with path.open("rb") as file:
        head = file.read(len(PARQUET))
    if head == PARQUET:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as parquet:
            for group in range(parquet.num_row_groups) if only is None else [only]:
                yield parquet.iter_batches(BATCH_ROWS, [group], columns, use_threads=False)
    else:
        batches = arrow_batches(path, stamp(path))
        for batch in batches if only is None else [batches[only]]:
            yield iter([batch.slice(start, BATCH_ROWS) for start in range(0, len(batch), BATCH_ROWS)])


def read_cell(path: Path, cell: list[Any]) -> bytes:
    group, offset, column, *keys = cell
    value = read_whole_cell(path, stamp(path), group, offset, column)
    for key in keys:
        value = value[key]
    return value


@lru_cache(maxsize=1)  # a row's pictures are read one after another
def read_whole_cell(path: Path, stamped: object, group: int, offset: int, column: str) -> Any:
    for batches in row_groups(path, [column], only=group):
        cells = (cell for batch in batches for cell in batch.column(column))
        for cell in islice(cells, offset, None):
            return cell.as_py()
    raise UserError(f"{path} has changed since it was prepared")
