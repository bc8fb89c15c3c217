"""vlm-merger fetch"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def fetch(
    names: Annotated[
        list[str] | None, Argument(help="Studies, configs or models' hub ids. key=value changes a study or a config.")
    ] = None,
    tasks: Annotated[str | None, Option(help="Benchmarks too: lmms-eval's tasks, or `paper`.")] = None,
    include_path: Annotated[Path | None, Option(help="A folder with tasks of your own.")] = None,
) -> None:
    """Download models and benchmarks ahead, for a machine with no network.

    They go to HF_HOME, which that machine must share.
    """
    from vlm_merger.workflows import fetch as fetching

    overrides = [name for name in names or [] if "=" in name and not Path(name).exists()]
    fetching.fetch([name for name in names or [] if name not in overrides], overrides, tasks, include_path)
