"""What every family's tiny random model shares."""

from collections.abc import Iterable
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer, Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from vlm_merger.families.template import ChatFormat

TEXT = {
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16,
}  # fmt: skip


def train_tokenizer(texts: Iterable[str], chat: ChatFormat, *more_tokens: str) -> PreTrainedTokenizerFast:
    """Byte-level, so it reads any text; the words of `texts` become single tokens."""
    special = ["<|endoftext|>", *more_tokens, *chat.other_tokens, *chat.control_tokens]
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, vocab_size=1024, min_frequency=1, special_tokens=special, show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token=chat.turn_end, pad_token=special[0])


def counting_tokenizer(chat: ChatFormat) -> PreTrainedTokenizerFast:
    """For estimates: every four characters are a token."""
    counting = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    counting.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]{1,4}"), "isolated")
    counting.add_special_tokens([*chat.other_tokens, *chat.control_tokens])
    return PreTrainedTokenizerFast(tokenizer_object=counting, eos_token=chat.turn_end, pad_token=chat.turn_end)


def write_weights(kind: type[PreTrainedModel], config: PreTrainedConfig, out: Path, dtype: torch.dtype) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        kind._from_config(config, dtype=dtype).save_pretrained(out, save_original_format=False)
