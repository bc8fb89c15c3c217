"""What turns SmolVLM's stock classes into ours. Each stands before the stock class among a class's bases."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import ModelOutput

from .compressors import require_size
from .errors import UserError
from .folding import Folding, through
from .plan import Plan, gaps_after
from .sizing import count_tokens
from .smolvlm_connector import connector_of, tile_tokens
from .vlm import VLM, Body, MergerConfig, Tower, keep_initial_values

TILES_AT_ONCE = 16  # in inference, where a batch of prompts may bring hundreds


def to_patches(tiles: Tensor, patch: int) -> Tensor:
    """[t,3,S,S] → [N, 3·p²], row by row."""
    side = tiles.shape[-1] // patch
    return tiles.reshape(-1, 3, side, patch, side, patch).permute(0, 2, 4, 1, 3, 5).reshape(-1, 3 * patch**2)


def to_tiles(patches: Tensor, side: int, patch: int) -> Tensor:
    """The inverse of `to_patches`, for tiles of `side` patches."""
    tiles = patches.reshape(-1, side, side, 3, patch, patch).permute(0, 3, 1, 4, 2, 5)
    return tiles.reshape(-1, 3, side * patch, side * patch)


def independent_runs(offsets: Tensor) -> list[int]:
    """A plan's offsets [tiles,s²] → the lengths of runs of about TILES_AT_ONCE tiles, none of which needs another."""
    tiles, patches = (torch.arange(length, device=offsets.device) for length in offsets.shape)
    needs_no_other = (patches + offsets).amin(1) >= 0
    starts = (tiles * needs_no_other).cummax(0).values
    return (starts // TILES_AT_ONCE).unique_consecutive(return_counts=True)[1].tolist()


def with_smooth_positions(embeddings: Any, args: Any, kwargs: dict[str, Any], stock: Tensor) -> Tensor:
    """A hook. For a shrunk tile the stock code skips rows of the position table, which reads worse than resizing it."""
    tiles = kwargs["pixel_values"]
    full = embeddings.num_patches_per_side
    side = tiles.shape[-1] // embeddings.patch_size
    if side >= full or tiles.shape[-1] != tiles.shape[-2]:
        return stock
    table = embeddings.position_embedding(torch.arange(full**2, device=stock.device)).T.reshape(1, -1, full, full)
    positions = F.interpolate(table.float(), size=side, mode="bilinear").to(stock.dtype)
    return (embeddings.patch_embedding(tiles) + positions).flatten(2).mT


def with_exact_positions(embeddings: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A pre-hook for vLLM, which finds a patch's row and column by rounding, and misses one of each at a side of 27."""
    tiles = kwargs["pixel_values"]
    full = embeddings.num_patches_per_side
    if [side // embeddings.patch_size for side in tiles.shape[-2:]] != [full, full]:
        return args, kwargs
    return args, kwargs | {"position_ids": torch.arange(full**2, device=tiles.device).expand(len(tiles), -1)}


class SmolConfig(MergerConfig):
    guarded = "num_channels"

    def unguarded(self) -> int:
        return 3

    @property
    def block_size(self) -> int:
        return self.scale_factor

    def set_block_size(self, size: int) -> None:
        self.scale_factor = size
        if hasattr(self.text_config, "pixel_shuffle_factor"):  # the published configs repeat it there
            self.text_config.pixel_shuffle_factor = size


class SmolTower(Tower):
    decisive_settings = ("num_attention_heads", "hidden_act", "layer_norm_eps")
    spatial_merge_size = 1

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embeddings.register_forward_hook(with_smooth_positions, with_kwargs=True)

    def unmerged(self, hidden_states: Tensor, grid_thw: Tensor, size: int | None = None, **kwargs: Any) -> ModelOutput:
        """All tiles have one side."""
        tiles = to_tiles(hidden_states, int(grid_thw[0, 1]), self.patch_size).to(self.dtype)
        features = super(Tower, self).forward(pixel_values=tiles, return_dict=True).last_hidden_state
        return BaseModelOutputWithPooling(last_hidden_state=features, pooler_output=features.flatten(0, 1))

    def planned(self, hidden_states: Tensor, grid_thw: Tensor, offsets: Tensor) -> ModelOutput:
        folding = Folding(offsets, grid_thw)

        def step(block: Any, x: Tensor) -> Tensor:
            own = block.self_attn
            normed = block.layer_norm1(x)
            q, k, v = (
                linear(normed).unflatten(1, (own.num_heads, -1)) for linear in (own.q_proj, own.k_proj, own.v_proj)
            )
            x = x + own.out_proj(folding.attention(q, k, v))
            return x + block.mlp(block.layer_norm2(x))

        side = int(grid_thw[0, 1])
        tiles = to_tiles(hidden_states, side, self.patch_size).to(self.dtype)
        whole = tiles.new_ones(len(tiles), side, side, dtype=torch.bool)
        x = self.embeddings(pixel_values=tiles, patch_attention_mask=whole).flatten(0, 1)[folding.computed]
        for block in self.encoder.layers:
            x = through(step, block, x)
        return BaseModelOutputWithPooling(pooler_output=self.post_layernorm(x)[folding.stand_ins])

    def forward(
        self,
        pixel_values: Tensor,
        patch_attention_mask: Tensor | None = None,
        offsets: Tensor | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """As the stock one, or under a plan's `offsets` [tiles,s²].

        Whole tiles with nothing to skip go by way of `unmerged`, where a feature cache may stand.
        """
        padded = patch_attention_mask is not None and not patch_attention_mask.all()
        wants_more = any(value for key, value in kwargs.items() if key.startswith("output_"))
        if offsets is None and (padded or wants_more):
            return super().forward(pixel_values, patch_attention_mask, **kwargs)
        side = pixel_values.shape[-1] // self.patch_size
        grid = torch.tensor([[1, side, side]], device=pixel_values.device)
        if offsets is None:
            offsets = grid.new_zeros(len(pixel_values), side**2)
        features = []
        lengths = independent_runs(offsets)
        for tiles, own in zip(pixel_values.split(lengths), offsets.split(lengths), strict=True):
            inputs = to_patches(tiles, self.patch_size), grid.repeat(len(tiles), 1)
            output = self.planned(*inputs, own.flatten()) if own.any() else self.unmerged(*inputs)
            features.append(output.pooler_output)
        return BaseModelOutputWithPooling(last_hidden_state=torch.cat(features).unflatten(0, (-1, side**2)))


class SmolBody(Body):
    config: SmolConfig

    def __init__(self, config: SmolConfig) -> None:
        super().__init__(config)
        vision = config.vision_config
        side = vision.image_size // vision.patch_size
        self.image_token_id = config.image_token_id
        self.image_seq_len = count_tokens((1, side, side), config.block_size)
        self.vision_model = self.tower_class._from_config(vision)
        self.connector = connector_of(config.spec, config)
        keep_initial_values([self.connector])
        self.text_model = AutoModel.from_config(config.text_config)
        self.post_init()
        self.register_forward_pre_hook(SmolBody.with_gaps_in_positions, with_kwargs=True)

    def plan_in(self, pixel_values: Tensor, mask: Tensor) -> Plan:
        """Of the tiles that are no padding, a row for each."""
        patches = (pixel_values.shape[-1] // self.vision_model.patch_size) ** 2
        rows = mask[mask[..., patches] == 1]  # a tile's first block is always kept
        return Plan(rows[:, :patches], rows[:, patches:] == 1)

    def gaps_before(self, input_ids: Tensor | None, inputs: dict[str, Any]) -> Tensor | None:
        """[R,L]: how many tokens the plan in `inputs` leaves out before each, if there is a plan."""
        mask = inputs.get("pixel_attention_mask")
        if mask is None or mask.ndim != 3:
            return None
        if input_ids is None:
            raise UserError("A model that skips repeats needs input_ids, to give each token its position.")
        gaps = gaps_after(self.plan_in(inputs["pixel_values"], mask).kept.flatten()).to(input_ids)
        after = torch.zeros_like(input_ids).index_put((input_ids == self.image_token_id,), gaps)
        return after.cumsum(1) - after

    def with_gaps_in_positions(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A pre-hook, for callers who give no positions. Later tokens go on from those of the prompt."""
        if kwargs.get("position_ids") is not None:
            return args, kwargs
        ids = args[0] if args else kwargs.get("input_ids")
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        seen = 0 if cache is None else cache.get_seq_length()
        shift = self.rope_deltas if seen else None
        gaps = self.gaps_before(ids, kwargs)
        if gaps is not None:
            shift = gaps if shift is None else gaps + shift
        self.rope_deltas = None if shift is None else shift[:, -1:]
        if shift is None:
            return args, kwargs
        rows, length = (kwargs["inputs_embeds"] if ids is None else ids).shape[:2]
        if kwargs.get("attention_mask") is None:  # or transformers would take each gap for the start of a sample
            kwargs = kwargs | {"attention_mask": shift.new_ones(rows, seen + length)}
        return args, kwargs | {"position_ids": torch.arange(seen, seen + length, device=shift.device) + shift}

    def get_image_features(self, pixel_values: Tensor, pixel_attention_mask: Any = None, **kwargs: Any) -> ModelOutput:
        """pixel_values [prompts,tiles,3,S,S], padded with tiles of zeros.

        An elastic model's mask is [prompts,tiles], and holds each tile's block size. So its inputs carry their size.
        Where repeats are skipped it is [prompts,tiles,s²+B], and holds each tile's plan: its offsets, and what is kept.
        """
        axes = 0 if pixel_attention_mask is None else pixel_attention_mask.ndim
        self.require_own_processor(inputs_are_elastic=axes == 2, inputs_are_planned=axes == 3)
        real = pixel_values.flatten(2).ne(0).any(-1)
        kept = None
        if axes == 3:
            kwargs["offsets"], kept = self.plan_in(pixel_values, pixel_attention_mask)
            pixel_attention_mask = None
        if self.elastic_sizes:
            sizes = pixel_attention_mask * real
            pixel_attention_mask = None
        else:
            sizes = self.config.block_size * real
        kwargs["return_dict"] = True
        output = super().get_image_features(pixel_values, pixel_attention_mask, **kwargs)
        tokens = list(self.merged(output.last_hidden_state, sizes[real].tolist()))
        if kept is not None:
            tokens = [own[wanted] for own, wanted in zip(tokens, kept, strict=True)]
        if isinstance(output.pooler_output, Tensor):  # older releases take rows of equal length
            output.pooler_output = torch.cat(tokens).unsqueeze(1) if axes in (2, 3) else torch.stack(tokens)
        else:
            tiles = iter(tokens)
            counts = [sum(map(len, islice(tiles, count))) for count in real.sum(1).tolist()]
            output.pooler_output = list(torch.cat(tokens).split(counts))
        return output

    def merged(self, features: Tensor, sizes: list[int]) -> Iterator[Tensor]:
        """features [tiles,s²,d] → each tile's tokens [B,h]."""
        runs = [(size, len(list(run))) for size, run in groupby(sizes)]
        parts = features.split([tiles for _, tiles in runs])
        for (size, _), x in zip(runs, parts, strict=True):
            require_size(size, self.elastic_sizes or [self.config.block_size])
            yield from tile_tokens(self.connector, x, size)


class SmolVLM(VLM):
    def __init__(self, config: SmolConfig) -> None:
        super().__init__(config)
        self.image_token_id = config.image_token_id
        self.vocab_size = config.text_config.vocab_size

    @property
    def tower(self) -> SmolTower:
        return self.model.vision_model

    @property
    def mergers(self) -> list[nn.Module]:
        return [self.model.connector]

    @property
    def lm(self) -> PreTrainedModel:
        return self.model.text_model

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        # The stock method gives the model positions, and would count them without a plan's gaps.
        ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        gaps = self.model.gaps_before(ids, kwargs)
        if gaps is not None and kwargs.get("position_ids") is None:
            mask = kwargs.get("attention_mask")
            mask = torch.ones_like(gaps) if mask is None else mask
            kwargs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0) + gaps
        return super().generate(*args, **kwargs)
