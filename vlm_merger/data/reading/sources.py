"""Reads a file's rows with the reader that its content calls for."""

import re
from pathlib import Path

from vlm_merger.data.archives import unpack_advice
from vlm_merger.data.reading import csv_rows, workbooks
from vlm_merger.data.reading.across_rows import Rows
from vlm_merger.data.reading.folders import named_kind
from vlm_merger.data.reading.json_rows import read_json_rows
from vlm_merger.data.reading.tables import is_table, read_table_rows
from vlm_merger.data.reading.webdataset import read_shard_rows
from vlm_merger.model.errors import UserError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
JSON_START = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*["}]')  # an object, alone or in arrays. A title may begin with [


def stored_rows(path: Path) -> Rows:
    with path.open("rb") as file:
        head = file.read(2**12)
    if is_table(head):
        yield from ((None, row) for row in read_table_rows(path))
    elif head[257:262] == b"ustar":
        yield from ((None, row) for row in read_shard_rows(path))
    elif workbooks.is_workbook(path, head):
        yield from workbooks.read_workbook_rows(path)
    elif path.suffix.lower() == ".numbers":
        raise UserError(f"{path} is a file of Apple's Numbers. Export it to Excel or CSV.")
    elif head.startswith((b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh")):
        raise UserError(unpack_advice(path))
    elif named_kind(path.name):
        raise UserError(f"{path} holds no rows. To ask about pictures or videos, give their folder and --prompt TEXT.")
    elif JSON_START.match(head) or path.suffix.lower() in JSON_SUFFIXES:
        for line, row in read_json_rows(path):
            # qwen-vl-finetune's packed files hold lists of rows.
            yield from ((line, item) for item in (row if isinstance(row, list) and row else [row]))
    else:
        yield from csv_rows.read_csv_rows(path)
