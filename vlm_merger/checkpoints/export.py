"""Writes a model, a run or a checkpoint as a Hugging Face folder."""

from inspect import getfile
from pathlib import Path
from typing import Any, Literal

import torch
from huggingface_hub import save_torch_state_dict
from jinja2 import Template

from vlm_merger.checkpoints import custom
from vlm_merger.checkpoints.carried import carry
from vlm_merger.checkpoints.custom import is_custom
from vlm_merger.checkpoints.history import history_for_export
from vlm_merger.checkpoints.hub import add_card
from vlm_merger.checkpoints.inheritance import Inheritance, write_inheritance
from vlm_merger.checkpoints.loading import ModelSource, block_sizes, merger_name
from vlm_merger.checkpoints.record import Stage
from vlm_merger.checkpoints.runs import write_history
from vlm_merger.families import IN_VLLM, family_of
from vlm_merger.families.preprocessing import Preprocessing
from vlm_merger.families.qwen.authors import their_tokenizer_config
from vlm_merger.model.errors import UserError
from vlm_merger.model.sizing import Resolution
from vlm_merger.model.vlm import VLM, MergerConfig
from vlm_merger.support.files import atomic_folder, read_json, require_empty, write_json
from vlm_merger.support.terminal import log

TEMPLATE = Path(__file__).with_name("card.md.jinja")


def model_card(
    model: VLM,
    resolution: Resolution,
    history: list[Stage] | None,
    remote_code: bool,
    authors: bool,
    preprocessing: Preprocessing | None = None,
    inheritance: Inheritance | None = None,
) -> str:
    family = family_of(model.config.model_type)
    tiled = family.shapes(model.config).tiled  # vLLM's own SmolVLM takes no video
    return Template(TEMPLATE.read_text(encoding="utf-8"), keep_trailing_newline=True).render(
        family=family,
        merger=merger_name(model.config),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        pictures=preprocessing.describe() if preprocessing else "",
        thinks=preprocessing and "enable_thinking" in preprocessing.encoder().template.source,
        size=model.config.block_size,
        sizes=block_sizes(model.config),
        resolution=resolution,
        history=history,
        inheritance=inheritance,
        remote_code=remote_code,
        authors=authors,
        in_vllm=IN_VLLM,
        custom=is_custom(model.config.spec.kind),
        frames=not tiled and {key: getattr(resolution, key) for key in ("fps", "min_frames", "max_frames")},
    )


Layout = Literal["auto", "code", "authors"]


def is_stock(config: MergerConfig) -> bool:
    return family_of(config.model_type).is_stock(config)


def stock_config(config: MergerConfig) -> dict[str, Any]:
    return family_of(config.model_type).stock_config(config)


def save_model(
    model: VLM,
    preprocessing: Preprocessing,
    out: Path,
    history: list[Stage] | None,
    layout: Layout = "auto",
    inheritance: Inheritance | None = None,
) -> None:
    """`history` describes the training stages; None says that the mergers are new."""
    config, family = model.config, family_of(model.config.model_type)
    config.dtype = config.text_config.dtype = config.vision_config.dtype = model.dtype
    config.text_config.use_cache = True
    weights = model.state_dict()
    # A config may say that they are tied, over weights that are not.
    config.tie_word_embeddings = model.lm_head.weight is model.get_input_embeddings().weight
    if hasattr(config.text_config, "tie_word_embeddings"):  # vLLM's SmolVLM reads this one
        config.text_config.tie_word_embeddings = config.tie_word_embeddings
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    shrinks = preprocessing.pixels.resolution.shrink != 1  # which the stock processor cannot do
    remote_code = layout == "code" or (layout == "auto" and (shrinks or not is_stock(config)))

    if layout == "auto" and not remote_code and preprocessing.pixels.resolution.min_frame_pixels:
        log.print("A stock processor does not enlarge small video frames as training did. --layout code does.")
        preprocessing = preprocessing.at(min_frame_pixels=0)  # so that it is scored as it is served
    with atomic_folder(out) as folder:
        if layout == "authors":
            if shrinks:
                raise UserError("The authors' layout holds only models that do not shrink their pictures.")
            content, weights = family.in_authors_layout(config, weights)
        elif remote_code:
            content = config.to_diff_dict() | write_code(folder, config.spec.kind, family.name)
        else:
            content, weights = stock_config(config), family.as_published(weights)
        write_json(folder / "config.json", family.portable(content))
        save_torch_state_dict(weights, folder, max_shard_size="5GB", metadata={"format": "pt"})
        preprocessing.save(folder, remote_code)
        if layout == "authors":
            write_json(path := folder / "tokenizer_config.json", their_tokenizer_config(read_json(path)))
        write_history(folder, history)
        write_inheritance(folder, inheritance)
        preprocessing.save_generation(folder)
        resolution, theirs = preprocessing.pixels.resolution, layout == "authors"
        add_card(folder, model_card(model, resolution, history, remote_code, theirs, preprocessing, inheritance))


def write_code(folder: Path, kind: str, model_type: str = "qwen3_vl") -> dict[str, Any]:
    """Copies the model's code, and returns the config entries that point to it."""
    family = family_of(model_type)
    model, entry = family.model_class, "modeling"
    carry([Path(getfile(model)), Path(getfile(family.processor_class))], folder)
    if custom.is_custom(kind):
        entry, classes = "modeling_custom", (model.__name__, model.body_class.__name__)
        (folder / custom.FILE_NAME).write_bytes(custom.sources[kind])
        (folder / f"{entry}.py").write_text(custom.entry_file(kind, classes), encoding="utf-8")
    auto_map = {
        "AutoConfig": f"modeling.{model.config_class.__name__}",
        "AutoModel": f"{entry}.{model.body_class.__name__}",
        "AutoModelForImageTextToText": f"{entry}.{model.__name__}",
        "AutoModelForMultimodalLM": f"{entry}.{model.__name__}",
    }
    return {"architectures": [model.__name__], "auto_map": auto_map}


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
