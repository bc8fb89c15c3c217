"""Prints the smallest archives of a data set on the hub, one a line: as many as fit the size, and at least one.

python data_prep/smallest.py REPOSITORY PATTERN GB
"""

from fnmatch import fnmatch
from itertools import accumulate

import typer
from huggingface_hub import dataset_info


def main(repository: str, pattern: str, gb: float) -> None:
    sizes = {file.rfilename: file.size or 0 for file in dataset_info(repository, files_metadata=True).siblings or []}
    # The last part of a split zip is small, and of no use alone.
    whole = [name for name in sizes if fnmatch(name, pattern) and name.removesuffix(".zip") + ".z01" not in sizes]
    if not whole:
        raise SystemExit(f"{repository} has no {pattern}.")
    whole.sort(key=sizes.__getitem__)
    for name, total in zip(whole, accumulate(sizes[name] for name in whole), strict=True):
        if name == whole[0] or total <= gb * 1e9:
            print(name)


if __name__ == "__main__":
    typer.run(main)
