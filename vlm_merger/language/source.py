"""Opens a language model's run, checkpoint or export, and writes exports. No remote code is needed."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jinja2 import Template
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedTokenizerFast

from vlm_merger.checkpoints.history import read_history, write_history
from vlm_merger.checkpoints.hub import add_card, carry, model_folder
from vlm_merger.checkpoints.record import Stage
from vlm_merger.checkpoints.runs import Checkpoint, find_checkpoint
from vlm_merger.families.hub_code import LOAD_OPTIONS, without_code
from vlm_merger.language.texts import open_tokenizer, vocabulary_fingerprint
from vlm_merger.model.errors import UserError
from vlm_merger.model.lm_modeling import SparseLMConfig, SparseLMForCausalLM
from vlm_merger.support.files import atomic_folder, read_json, require_empty

HERE = Path(__file__).parent
CARRIED = [HERE.parent / "model" / "lm_modeling.py"]  # with what it imports
AUTO_MAP = {
    "AutoConfig": "lm_modeling.SparseLMConfig",
    "AutoModel": "lm_modeling.SparseLMModel",
    "AutoModelForCausalLM": "lm_modeling.SparseLMForCausalLM",
}


@dataclass
class LanguageSource:
    name: str

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        return find_checkpoint(self.name)

    @cached_property
    def folder(self) -> Path:
        return model_folder(self.name)

    @cached_property
    def config(self) -> SparseLMConfig:
        checkpoint = self.checkpoint
        content = checkpoint.language.language_model if checkpoint else read_json(self.folder / "config.json")
        if content.get("model_type") != SparseLMConfig.model_type:
            raise UserError(f"{self.name} is not a model of `vlm-merger lm train`.")
        return SparseLMConfig(**without_code(content))

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        if not self.checkpoint:
            return open_tokenizer(self.folder)
        folder = self.checkpoint.folder.resolve().with_name("tokenizer")
        found = open_tokenizer(folder) if folder.is_dir() else None
        if found is None or vocabulary_fingerprint(found) != self.checkpoint.language.vocabulary:
            raise UserError(f"{self.name} needs its own run's tokenizer in {folder}.")
        return found

    @property
    def history(self) -> list[Stage]:
        return self.checkpoint.record.history if self.checkpoint else read_history(self.folder)

    def load(self, dtype: torch.dtype | None = None) -> SparseLMForCausalLM:
        """On the CPU, and by default in the dtype that it trained in."""
        config, checkpoint = self.config, self.checkpoint
        folder = None
        options: dict[str, Any] = dict(LOAD_OPTIONS)
        try:
            if checkpoint:
                options["state_dict"] = dict(checkpoint.tensors("weights"))
                dtype = dtype or getattr(torch, checkpoint.record.dtype)
            else:
                folder = self.folder
            model = SparseLMForCausalLM.from_pretrained(folder, config=config, dtype=dtype or "auto", **options)
        except SafetensorError as error:
            raise UserError(f"The weights in {self.name} are damaged: {error}") from None
        model.generation_config = GenerationConfig(eos_token_id=config.eos_token_id, pad_token_id=config.eos_token_id)
        return model


def export(source: LanguageSource, out: Path, dtype: torch.dtype | None = None) -> None:
    require_empty(out)
    if source.checkpoint:
        source.checkpoint.warn_if_unfinished("Exporting")
    model = source.load(dtype)
    model.config.auto_map = AUTO_MAP
    with atomic_folder(out) as folder:
        model.save_pretrained(folder)
        source.tokenizer.save_pretrained(folder)
        carry(CARRIED, folder)
        write_history(folder, source.history)
        card = Template((HERE / "card.md.jinja").read_text(encoding="utf-8"), keep_trailing_newline=True).render(
            spec=model.config.attention_spec(), parameters=model.num_parameters(), history=source.history
        )
        add_card(folder, card)
