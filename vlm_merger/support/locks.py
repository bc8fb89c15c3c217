"""One writer for each place. Forked workers do not inherit this kind of lock, so it ends with its process.

filelock's `FileLock` is not used, since lmms-eval replaces it, for the whole process, by one that lets a second writer
of the same thread in.
"""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import get_ident
from typing import IO

from filelock import SoftFileLease, Timeout

from vlm_merger.model.errors import UserError

LEASE_SECONDS = 60
# The system's locks tell only processes apart. By lock file, the thread that holds it.
holders: dict[tuple[int, Path], int] = {}


class InUse(UserError):
    pass


def in_use(place: Path) -> InUse:
    return InUse(f"{place} is in use by another run. Stop that one, or choose another place.")


def lock_file(file: IO[str], wait: bool = True) -> bool:
    """False where the file system has no locks, as on some Lustre and NFS mounts."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    return True


@contextmanager
def holding(lock: Path, place: Path, wait: bool) -> Iterator[None]:
    key = os.getpid(), lock
    while holders.setdefault(key, get_ident()) != get_ident():
        if not wait:
            raise in_use(place)
        time.sleep(0.05)
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with lock.open("a") as file, ExitStack() as held:
            try:
                if not lock_file(file, wait):
                    # A file that its holder keeps touching. That of a run which was killed expires.
                    lease = SoftFileLease(f"{lock}.lease", lease_duration=LEASE_SECONDS, timeout=-1 if wait else 0)
                    held.enter_context(lease)
                if not os.path.samestat(os.fstat(file.fileno()), lock.stat()):  # its last holder has just removed it
                    raise in_use(place)
            except (BlockingIOError, PermissionError, FileNotFoundError, Timeout):
                raise in_use(place) from None
            yield
    finally:
        del holders[key]


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """For a folder that is written into. Its holder may lock it again."""
    lock = folder.resolve() / ".lock"
    if holders.get((os.getpid(), lock)) == get_ident():
        yield
    else:
        with holding(lock, folder, wait):
            yield


@contextmanager
def reserved(place: Path) -> Iterator[None]:
    """For a file or folder that appears whole. The lock lies beside it, and goes at the end."""
    lock = place.resolve().with_name(f".{place.resolve().name}.lock")
    if (os.getpid(), lock) in holders:
        raise in_use(place)
    with holding(lock, place, wait=False):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)
