"""The code that an export carries. transformers wants it in one flat folder."""

import re
from collections.abc import Iterable
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
OUR_IMPORT = re.compile(r"^( *from )(vlm_merger[\w.]*\.|\.)(\w+)( import)", re.MULTILINE)


def carry(files: Iterable[Path], folder: Path) -> None:
    """Copies the files, with all of ours that they import."""
    waiting, copied = list(files), dict[str, Path]()
    while waiting:
        file = waiting.pop()
        if file.name in copied:
            assert copied[file.name] == file, f"{file} and {copied[file.name]} cannot lie in one folder"
            continue
        copied[file.name], code = file, file.read_text(encoding="utf-8")
        for _, package, module, _ in OUR_IMPORT.findall(code):
            home = file.parent if package == "." else PACKAGE.joinpath(*package.split(".")[1:])
            waiting.append(home / f"{module}.py")
        (folder / file.name).write_text(OUR_IMPORT.sub(r"\1.\3\4", code), encoding="utf-8")
