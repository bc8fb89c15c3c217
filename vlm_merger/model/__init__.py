"""The code that an export carries: mergers, models, processors and media readers.

transformers wants an export's code in one flat folder. These files are copied there as they are, so they import each
other only as `from .name import x`, and nothing else of ours. transformers demands every other import in advance,
unless it stands inside `try`.

Shapes: N patches of width d form B blocks of T patches. They arrive in block order:
(frame, block row, block column, row in block, column in block).
"""
