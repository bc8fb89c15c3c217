"""Users' own compressors: a class in a file or module that needs only torch."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from vlm_merger.model.compressors import COMPRESSORS
from vlm_merger.model.errors import UserError

FILE_NAME = "custom_compressor.py"  # inside a model folder
sources: dict[str, bytes] = {}  # by kind


def is_custom(kind: str) -> bool:
    return ":" in kind


def register(reference: str) -> str:
    """Loads `FILE.py:CLASS` or `package.module:CLASS`. Returns its kind, which follows its code and not its place."""
    where, _, name = reference.rpartition(":")
    path = Path(where).expanduser() if where.endswith(".py") else module_file(where)
    if not path.is_file():
        raise UserError(f"The compressor's file {path} does not exist.")
    code = path.read_bytes()
    try:
        tree = ast.parse(code, str(path))
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}") from None
    for imported in imports_of(tree):
        if imported.partition(".")[0] in ("", "vlm_merger") or (path.parent / f"{imported}.py").exists():
            raise UserError(f"{path} imports {imported}. It is copied into the export, so it must stand alone.")

    module_name = f"custom_{hashlib.sha256(code).hexdigest()[:12]}"
    if module_name not in sys.modules:
        module = sys.modules[module_name] = ModuleType(module_name)
        exec(compile(tree, str(path), "exec"), vars(module))
    if not hasattr(sys.modules[module_name], name):
        raise UserError(f"{path} defines no {name}.")
    kind = f"{module_name}:{name}"
    COMPRESSORS[kind] = getattr(sys.modules[module_name], name)
    sources[kind] = code
    return kind


def imports_of(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


def module_file(module: str) -> Path:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        spec = None
    if spec is None or spec.origin is None:
        raise UserError(f"There is no module {module!r}. Install it, or give the compressor as FILE.py:CLASS.")
    return Path(spec.origin)


def register_carried(kind: str, folder: Path, trusted: bool) -> None:
    """Loads the compressor that a model folder carries."""
    if kind in COMPRESSORS:
        return
    if not trusted:
        raise UserError(
            f"{folder} carries its own compressor, {FILE_NAME}. To run that code, pass --trust-remote-code "
            "(for train: trust_remote_code=true)."
        )
    loaded = register(f"{folder / FILE_NAME}:{kind.partition(':')[2]}")
    COMPRESSORS[kind] = COMPRESSORS[loaded]
    sources[kind] = sources[loaded]


def write_entry(kind: str, classes: Sequence[str], folder: Path) -> str:
    """Copies the compressor into an export. Returns the module that gives `classes` with it in their table."""
    (folder / FILE_NAME).write_bytes(sources[kind])
    code = (
        "from .compressors import COMPRESSORS\n"
        f"from .{Path(FILE_NAME).stem} import {kind.partition(':')[2]} as Compressor\n"
        f"from .modeling import {', '.join(classes)}\n\n"
        f"COMPRESSORS[{kind!r}] = Compressor\n"
    )
    (folder / "modeling_custom.py").write_text(code, encoding="utf-8")
    return "modeling_custom"
