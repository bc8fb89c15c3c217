"""A run, a checkpoint or another layout as a Hugging Face folder."""

from pathlib import Path

import torch

from vlm_merger.checkpoints.history import history_for_export
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.saving import Layout, save_model
from vlm_merger.errors import UserError
from vlm_merger.files import require_empty


def export(source: ModelSource, out: Path, dtype: torch.dtype | None = None, layout: Layout = "auto") -> None:
    require_empty(out)
    if source.checkpoint:
        source.checkpoint.warn_if_unfinished("Exporting")
    model = source.load(dtype)
    history = history_for_export(source.history, source.run, out)
    save_model(model, source.preprocessing, out, history, layout, source.inheritance)


def upload(folder: Path, repository: str, private: bool = True) -> str:
    """Returns the model's URL."""
    from huggingface_hub import HfApi

    try:
        hub = HfApi()
        url = hub.create_repo(repository, private=private, exist_ok=True)
        hub.upload_folder(repo_id=url.repo_id, folder_path=folder)
    except Exception as error:  # the hub client raises its HTTP library's errors too
        raise UserError(f"{folder} is written, but its upload failed: {error}. Retry with `hf upload`.") from None
    return str(url)
