"""Writes a model, a run or a checkpoint as a Hugging Face folder."""

from inspect import getfile
from pathlib import Path
from typing import Any, Literal

import torch
from huggingface_hub import save_torch_state_dict
from jinja2 import Template

from vlm_merger.checkpoints import custom
from vlm_merger.checkpoints.history import history_for_export, write_history
from vlm_merger.checkpoints.hub import add_card, carry
from vlm_merger.checkpoints.inheritance import Inheritance, write_inheritance
from vlm_merger.checkpoints.loading import ModelSource, block_sizes, merger_name
from vlm_merger.checkpoints.record import Stage
from vlm_merger.families import family_of
from vlm_merger.families.family import Family, Weights
from vlm_merger.families.preprocessing import Preprocessing
from vlm_merger.families.qwen.authors import their_tokenizer_config
from vlm_merger.model.errors import UserError
from vlm_merger.model.plan import level_of
from vlm_merger.model.vlm import VLM
from vlm_merger.support.files import atomic_folder, read_json, require_empty, write_json
from vlm_merger.support.terminal import log

CARD = Template(Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8"), keep_trailing_newline=True)
ExportLayout = Literal["auto", "code", "authors"]


def export(
    source: ModelSource,
    out: Path,
    dtype: torch.dtype | None = None,
    layout: ExportLayout = "auto",
    **resolution: Any,
) -> None:
    """`resolution` has changes to the fields of the source's."""
    require_empty(out)
    if resolution.get("boldness"):
        level_of(resolution["boldness"])
        source.config.spec.require_plannable()
    preprocessing = source.preprocessing.at(**resolution)
    if source.checkpoint:
        source.checkpoint.warn_if_unfinished("Exporting")
    model = source.load(dtype)
    history = history_for_export(source.history, source.run, out)
    save_model(model, preprocessing, out, history, layout, source.inheritance)


def save_model(
    model: VLM,
    preprocessing: Preprocessing,
    out: Path,
    history: list[Stage] | None,
    layout: ExportLayout = "auto",
    inheritance: Inheritance | None = None,
) -> None:
    """`history` describes the training stages; None says that the mergers are new.

    The layout `auto` is the stock one where transformers' own classes compute the model, and else `code`.
    """
    config = model.config
    family = family_of(config.model_type)
    weights = settle_config(model)
    resolution = preprocessing.pixels.resolution
    config.skips_repeats = bool(resolution.boldness)
    if layout == "auto" and not (resolution.is_stock and family.is_stock(config)):
        layout = "code"
    if layout == "authors" and not resolution.is_stock:
        raise UserError("The authors' layout holds only models that do not shrink their pictures or skip repeats.")
    if layout == "auto" and resolution.min_frame_pixels:
        log.print("A stock processor does not enlarge small video frames as training did. --layout code does.")
        preprocessing = preprocessing.at(min_frame_pixels=0)  # so that it is scored as it is served

    with atomic_folder(out) as folder:
        preprocessing.save(folder, remote_code=layout == "code")
        preprocessing.save_generation(folder)
        if layout == "authors":
            content, weights = family.in_authors_layout(config, weights)
            tokenizer = folder / "tokenizer_config.json"
            write_json(tokenizer, their_tokenizer_config(read_json(tokenizer)))
        elif layout == "code":
            content = config.to_diff_dict() | write_code(folder, family, config.spec.kind)
        else:
            content = family.stock_config(config)
            weights = family.as_published(weights)
        write_json(folder / "config.json", family.portable(content))
        save_torch_state_dict(weights, folder, max_shard_size="5GB", metadata={"format": "pt"})
        write_history(folder, history)
        write_inheritance(folder, inheritance)
        add_card(folder, model_card(model, preprocessing, history, layout, inheritance))


def settle_config(model: VLM) -> Weights:
    """Makes the config say what the model is now, and returns the weights to store."""
    config = model.config
    config.dtype = config.text_config.dtype = config.vision_config.dtype = model.dtype
    config.text_config.use_cache = True
    # A config may say that they are tied, over weights that are not.
    config.tie_word_embeddings = model.has_tied_head
    if hasattr(config.text_config, "tie_word_embeddings"):  # vLLM's SmolVLM reads this one
        config.text_config.tie_word_embeddings = model.has_tied_head
    weights = model.state_dict()
    if model.has_tied_head:
        del weights["lm_head.weight"]
    return weights


def write_code(folder: Path, family: Family, kind: str) -> dict[str, Any]:
    """Copies the model's code, and returns the config entries that point to it."""
    carry([Path(getfile(family.model_class)), Path(getfile(family.processor_class))], folder)
    model = family.model_class.__name__
    body = family.model_class.body_class.__name__
    entry = custom.write_entry(kind, [model, body], folder) if custom.is_custom(kind) else "modeling"
    auto_map = {
        "AutoConfig": f"modeling.{family.model_class.config_class.__name__}",
        "AutoModel": f"{entry}.{body}",
        "AutoModelForImageTextToText": f"{entry}.{model}",
        "AutoModelForMultimodalLM": f"{entry}.{model}",
    }
    return {"architectures": [model], "auto_map": auto_map}


def model_card(
    model: VLM,
    preprocessing: Preprocessing,
    history: list[Stage] | None,
    layout: ExportLayout,
    inheritance: Inheritance | None,
) -> str:
    family = family_of(model.config.model_type)
    resolution = preprocessing.pixels.resolution
    frames = {key: getattr(resolution, key) for key in ("fps", "min_frames", "max_frames")}
    return CARD.render(
        family=family,
        merger=merger_name(model.config),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        pictures=preprocessing.describe(),
        thinks="enable_thinking" in preprocessing.encoder().template.source,
        size=model.config.block_size,
        sizes=block_sizes(model.config),
        resolution=resolution,
        history=history,
        inheritance=inheritance,
        remote_code=layout == "code",
        authors=layout == "authors",
        custom=custom.is_custom(model.config.spec.kind),
        frames=frames if family.vllm_takes_video else None,
    )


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
