"""The data of lmms-eval's tasks: fetched ahead, or found missing before any other work."""

import inspect
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_session, get_token, is_offline_mode

from vlm_merger.checkpoints.hub import HUB_ID, WAIT_SECONDS
from vlm_merger.model.errors import UserError


def is_on_hub(task: str, manager: Any) -> bool:
    """A group of tasks names no data, and is taken to be there."""
    path = manager._get_config(task).get("dataset_path")
    return not path or (bool(HUB_ID.fullmatch(path)) and not Path(path).exists())


def hub_answers() -> bool:
    try:
        get_session().head(constants.ENDPOINT, timeout=WAIT_SECONDS)
    except Exception:  # the hub client raises its HTTP library's errors too
        return False
    return True


@contextmanager
def without_waiting(tasks: list[str], manager: Any) -> Iterator[None]:
    """Where the hub does not answer, the libraries read their caches, and do not try again and again."""
    import datasets
    from lmms_eval.api.task import ConfigurableTask

    # Its own retries hide the cause in a RetryError. The hub's client retries a broken download anyway.
    ConfigurableTask.download = inspect.unwrap(ConfigurableTask.download)
    # On a shared file system it would choose a folder of this node's, which the next node does not have.
    os.environ.setdefault("LMMS_EVAL_DATASETS_CACHE", str(datasets.config.HF_DATASETS_CACHE))
    before = constants.HF_HUB_OFFLINE, datasets.config.HF_HUB_OFFLINE
    if not is_offline_mode() and any(is_on_hub(task, manager) for task in tasks) and not hub_answers():
        constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE, datasets.config.HF_HUB_OFFLINE = before


def require_login(tasks: list[str], manager: Any) -> None:
    """Most of lmms-eval's tasks ask the hub for their data with a token, and fail without one."""
    asking = [task for task in tasks if (manager._get_config(task).get("dataset_kwargs") or {}).get("token") is True]
    if asking and not get_token() and not is_offline_mode():
        raise UserError(f"lmms-eval needs a hub login for {', '.join(asking)}. Run `hf auth login`, or set HF_TOKEN.")


def require_data(tasks: list[str], manager: Any, include_path: Path | None) -> None:
    """Builds each task as a run does. That downloads its rows, its videos and what its metrics load."""
    faults = {}
    with without_waiting(tasks, manager):
        require_login(tasks, manager)
        for task in dict.fromkeys(tasks):
            try:
                manager.load_task_or_group([task], "chat")
            except (Exception, SystemExit) as error:
                faults[task] = f"{type(error).__name__}: {error}"
        is_offline = is_offline_mode()
    manager.task_group_map.clear()  # or the run would take a group's tasks for second copies
    if not faults:
        return
    first = next(iter(faults))
    message = f"lmms-eval cannot load {', '.join(faults)}. For {first}, it says: {faults[first]}"
    if is_offline:
        command = ["vlm-merger", "fetch", "--tasks", ",".join(faults)]
        if include_path:
            command += ["--include-path", str(include_path)]
        message += (
            f"\nThe hub is out of reach. On a machine that reaches it and shares HF_HOME, run: {shlex.join(command)}"
        )
    raise UserError(message)
