"""Media inside zip and uncompressed tar files, read where they lie. Nothing is ever extracted."""

import os
import posixpath
import shlex
import struct
import tarfile
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from unicodedata import normalize

from vlm_merger.data import limits
from vlm_merger.data.sample import BadRow, Place
from vlm_merger.model.errors import UserError

COMPRESSED_TARS = (".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst")
Member = tuple[str, int, int, int | None]  # archive, offset, size, and the zip method if it is a zip


def unpack_advice(path: Path) -> str:
    name, folder = shlex.quote(str(path)), shlex.quote(str(path.parent))
    if path.name.endswith(COMPRESSED_TARS):
        command = f"tar -xf {name} -C {folder}"
    elif path.with_suffix(".z01").exists():
        command = f"zip -s 0 {name} --out joined.zip && unzip joined.zip -d {folder}"
    else:
        tool = {".gz": "gunzip", ".xz": "unxz", ".bz2": "bunzip2", ".zst": "unzstd"}.get(path.suffix)
        command = f"{tool} {name}" if tool else f"unzip {name} -d {folder}"
    return f"{path.name} cannot be read in place. Unpack it: {command}"


def archives_in(root: Path) -> list[Path]:
    """The root itself if it is an archive, or else those at its top."""
    if root.is_file():
        return [root]
    return sorted(root / name for name in os.listdir(root) if name.lower().endswith((".zip", ".tar", *COMPRESSED_TARS)))


def members_of(path: Path) -> Iterator[tuple[str, Member]]:
    archive = path.name
    if path.name.endswith(COMPRESSED_TARS) or path.with_suffix(".z01").exists():
        raise UserError(unpack_advice(path))
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                for info in zipped.infolist():
                    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.flag_bits & 1:
                        raise UserError(unpack_advice(path))
                    if not info.is_dir():
                        # So that `read_member` refuses one that is over the limit without unpacking it.
                        size = info.file_size if info.file_size > limits.MAX_BYTES else info.compress_size
                        yield member_name(info), (archive, info.header_offset, size, info.compress_type)
        else:
            with tarfile.open(path, "r:") as tarred:
                yield from ((m.name, (archive, m.offset_data, m.size, None)) for m in tarred if m.isreg())
    except (zipfile.BadZipFile, tarfile.TarError) as error:
        raise UserError(f"{path.name} is damaged or cut short ({error}). Download it again.") from None


def member_name(info: zipfile.ZipInfo) -> str:
    """Unix zip writes UTF-8 names without saying so, and zipfile then reads them as cp437."""
    return info.filename if info.flag_bits & 0x800 else os.fsdecode(info.orig_filename.encode("cp437"))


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
        first, _, rest = (path := normalize("NFC", path)).partition("/")
        if first in self.members:
            yield first, rest
        for stem in self.members:
            yield from ((stem, path), (stem, f"{stem}/{path}"))

    def find(self, path: str) -> Place | None:
        found = {stem: self.members[stem][name] for stem, name in self.spellings(path) if name in self.members[stem]}
        if len(found) > 1:
            raise BadRow("ambiguous file", f"{path} is in the archives {', '.join(found)}; make one the media root")
        return place_of(path, *found.values()) if found else None

    @cached_property
    def sorted_names(self) -> dict[str, list[str]]:
        return {stem: sorted(members) for stem, members in self.members.items()}

    def folder(self, path: str) -> list[Place]:
        for stem, name in self.spellings(path):
            names, prefix = self.sorted_names[stem], f"{name}/"
            start = bisect_left(names, prefix)
            following = (names[index] for index in range(start, len(names)))
            inside = list(islice(takewhile(lambda n, p=prefix: n.startswith(p), following), limits.MAX_STILLS + 1))  # type: ignore[misc]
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
