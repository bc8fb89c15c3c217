"""Writes a model as a Hugging Face folder."""

import shutil
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import save_torch_state_dict
from transformers import GenerationConfig, Qwen3VLConfig

import vlm_merger.model
from vlm_merger.checkpoints import authors, custom
from vlm_merger.checkpoints.card import model_card
from vlm_merger.checkpoints.hub import add_card
from vlm_merger.checkpoints.preprocessing import Preprocessing
from vlm_merger.checkpoints.runs import write_history
from vlm_merger.data import chat
from vlm_merger.files import atomic_folder, read_json, write_json
from vlm_merger.model.merger import MergerSpec

Layout = Literal["auto", "authors"]
OUR_KEYS = ("format_version", "merger", "vision_rope", "qk_norm", "model_type", "auto_map", "architectures")


def has_qwen_shapes(config: Any) -> bool:
    """Qwen's own towers, and the paper's norms and projector."""
    spec, vision = MergerSpec(**config.merger), config.vision_config
    width = vision.hidden_size * (vision.spatial_merge_size**2 if spec.kind == "mlp" else 1)
    return config.vision_rope and config.qk_norm and spec.projector_width in (None, width) and not spec.sizes


def is_stock(config: Any) -> bool:
    return config.merger["kind"] == "mlp" and has_qwen_shapes(config)


def stock_config(config: Any) -> dict[str, Any]:
    content = {key: value for key, value in config.to_dict().items() if key not in OUR_KEYS}
    return Qwen3VLConfig(**content, architectures=["Qwen3VLForConditionalGeneration"]).to_diff_dict()


def save_model(
    model: Any, preprocessing: Preprocessing, out: Path, history: list[dict[str, Any]] | None, layout: Layout = "auto"
) -> None:
    """`history` describes the training stages; None says that the mergers are new."""
    config, spec = model.config, MergerSpec(**model.config.merger)
    config.dtype = config.text_config.dtype = config.vision_config.dtype = model.dtype
    config.text_config.use_cache = True
    weights = model.state_dict()
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    shrinks = preprocessing.pixels.resolution.shrink != 1  # which the stock processor cannot do
    remote_code = layout == "auto" and (shrinks or not is_stock(config))

    with atomic_folder(out) as folder:
        if layout == "authors":
            plain_ttr = spec.kind in ("mlp", "ttr", "ttr_conv") and spec.options.keys() <= {"ridge_floor", "ridge_init"}
            if shrinks or not (plain_ttr and has_qwen_shapes(config)):
                raise ValueError("The authors' layout holds only Qwen's towers with the paper's mergers and projector.")
            weights = {authors.their_name(name): tensor for name, tensor in weights.items()}
            content = authors.their_config(stock_config(config), spec.kind, spec.options)
        else:
            content = config.to_diff_dict() | write_code(folder, spec.kind) if remote_code else stock_config(config)
        write_json(folder / "config.json", content)
        save_torch_state_dict(weights, folder, max_shard_size="5GB", metadata={"format": "pt"})
        preprocessing.save(folder, remote_code)
        if layout == "authors":
            write_json(path := folder / "tokenizer_config.json", authors.their_tokenizer_config(read_json(path)))
        write_history(folder, history)
        tokenizer = preprocessing.tokenizer
        end = tokenizer.convert_tokens_to_ids(chat.TURN_END)
        GenerationConfig(eos_token_id=end, pad_token_id=tokenizer.pad_token_id).save_pretrained(folder)
        add_card(folder, model_card(model, preprocessing.pixels.resolution, history, remote_code, layout == "authors"))


def write_code(folder: Path, kind: str) -> dict[str, Any]:
    """Copies the model's code, and returns the config entries that point to it."""
    for file in Path(vlm_merger.model.__file__).parent.glob("[!_]*.py"):
        shutil.copyfile(file, folder / file.name)
    entry = "modeling"
    if custom.is_custom(kind):
        entry = "modeling_custom"
        (folder / custom.FILE_NAME).write_bytes(custom.sources[kind])
        (folder / f"{entry}.py").write_text(custom.entry_file(kind), encoding="utf-8")
    auto_map = {
        "AutoConfig": "configuration.MergerVLConfig",
        "AutoModel": f"{entry}.MergerVLModel",
        "AutoModelForImageTextToText": f"{entry}.MergerVLForConditionalGeneration",
    }
    return {"architectures": ["MergerVLForConditionalGeneration"], "auto_map": auto_map}
