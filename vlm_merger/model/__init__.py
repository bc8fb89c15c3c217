"""Mergers and their compressors, and how media are read. Nothing here knows a family, and an export carries it.

Shapes: N patches of width d form B blocks of T patches. They arrive in block order:
(frame, block row, block column, row in block, column in block).
"""
