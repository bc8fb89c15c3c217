"""What an export carries. The folder is flat and imports nothing else of the package.

Shapes: N patches of width d form B blocks of T patches. They arrive in block order:
(frame, block row, block column, row in block, column in block).
"""
