"""From a request to SmolVLM's tiles and tokens in vLLM, by way of the export's own processor."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from PIL import Image
from transformers import BatchFeature
from vllm.multimodal.inputs import MultiModalFieldConfig
from vllm.multimodal.parse import MultiModalDataParser
from vllm.multimodal.processing import (
    BaseDummyInputsBuilder,
    BaseMultiModalProcessor,
    BaseProcessingInfo,
    PromptReplacement,
)
from vllm.multimodal.processing.processor import PlaceholderFeaturesInfo

from vlm_merger.model.plan import Plan, joined
from vlm_merger.model.smolvlm_processing import IMAGE, LONGEST_EDGE, VIDEO, MergerSmolProcessor, Tiled
from vlm_merger.model.sources import fetch_images
from vlm_merger.serving.planned import Kept, WithinLimits, dearest_frames, require_reserved, skips_repeats

PLACEHOLDERS = {"image": IMAGE, "video": VIDEO}
OPTIONS = ("size", "do_image_splitting", "boldness")  # that a request may set


class SmolInfo(BaseProcessingInfo):
    def get_hf_processor(self, **kwargs: object) -> MergerSmolProcessor:
        return self.ctx.get_hf_processor(MergerSmolProcessor)

    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return dict.fromkeys(PLACEHOLDERS)

    def get_data_parser(self) -> MultiModalDataParser:
        return MultiModalDataParser(video_needs_metadata=True)

    def options(self, asked: Mapping[str, object]) -> dict[str, Any]:
        """A request's, over the server's."""
        options = self.ctx.get_merged_mm_kwargs(asked)
        unknown = options.keys() - {*OPTIONS, "device"}
        if unknown:
            raise ValueError(f"mm_processor_kwargs may have {', '.join(OPTIONS)}, and not {unknown.pop()}.")
        size = options.setdefault("size", dict(self.get_hf_processor().image_processor.size))
        if not isinstance(size, dict) or size.get("longest_edge") not in range(1, LONGEST_EDGE + 1):
            raise ValueError(f"size must have a longest_edge from 1 to {LONGEST_EDGE}, and is {size}.")
        return options

    @property
    def tile_tokens(self) -> int:
        processor = self.get_hf_processor()
        tiling, size, _ = processor.settings({})
        return tiling.tokens(size, processor.image_processor.shrink)

    @property
    def most_frames(self) -> int:
        return self.ctx.get_mm_config().media_io_kwargs["video"]["max_frames"]

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Mapping[str, int]) -> Mapping[str, int]:
        """With nothing skipped."""
        options = self.options({})
        tiling, _, _ = self.get_hf_processor().settings(options)
        rows, columns = tiling.rows_and_columns(1, 1, options["size"]["longest_edge"])
        tiles = rows * columns + (rows * columns > 1)
        return {"image": tiles * self.tile_tokens, "video": self.most_frames * self.tile_tokens}


class SmolDummies(BaseDummyInputsBuilder[SmolInfo]):
    """The dearest inputs, for which vLLM sets memory aside."""

    def get_dummy_text(self, mm_counts: Mapping[str, int]) -> str:
        return "".join(placeholder * mm_counts.get(kind, 0) for kind, placeholder in PLACEHOLDERS.items())

    def get_dummy_mm_data(self, seq_len: int, mm_counts: Mapping[str, int], mm_options: Any) -> dict[str, Any]:
        frames, tile = self.info.most_frames, self.info.get_hf_processor().settings({})[0].tile
        pixels = dearest_frames(frames, tile, tile)
        timing = {"fps": 1.0, "total_num_frames": frames, "frames_indices": list(range(frames))}
        return {
            "image": [Image.fromarray(pixels[0])] * mm_counts.get("image", 0),
            "video": [(pixels, timing)] * mm_counts.get("video", 0),
        }


class SmolPrompts(WithinLimits, BaseMultiModalProcessor[SmolInfo]):
    def encode(self, text: str) -> list[int]:
        return self.info.get_tokenizer().encode(text, add_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        return self.info.get_tokenizer().decode(ids, skip_special_tokens=False)

    def _call_hf_processor(self, hf_data: Mapping[str, Any], hf_kwargs: Mapping[str, object]) -> BatchFeature:
        processor, options = self.info.get_hf_processor(), self.info.options(hf_kwargs)

        def clip(frames: Any, timing: Mapping[str, Any]) -> Tiled:
            if skips_repeats(self.info.get_hf_config()):  # its frames go through the ViT together
                require_reserved(self.info, "video", len(frames) * self.info.tile_tokens)
            times = [index / timing["fps"] for index in timing["frames_indices"]]
            return processor.clip(frames, times, timing["total_num_frames"] / timing["fps"], options)

        found = {
            "image": [processor.picture(image, options) for image in fetch_images(hf_data.get("images", []))],
            "video": [clip(*video) for video in hf_data.get("videos", [])],
        }
        fields: dict[str, Any] = {}
        for kind, items in found.items():
            if items:
                tiles = fields[f"{kind}_tiles"] = torch.cat([item.tiles for item in items])
                offsets, kept = joined([item.plan or self.whole_plan(item.tiles) for item in items])
                fields[f"{kind}_offsets"] = offsets.view(len(tiles), -1)
                fields[f"{kind}_kept"] = kept.view(len(tiles), -1)
                fields[f"{kind}_count"] = torch.tensor([len(item.tiles) for item in items])
                fields[f"{kind}_ids"] = [torch.tensor(self.encode(item.text)) for item in items]
        return BatchFeature(fields)

    def whole_plan(self, tiles: torch.Tensor) -> Plan:
        """The plan that skips nothing."""
        side = tiles.shape[-1] // self.info.get_hf_config().vision_config.patch_size
        offsets = torch.zeros(len(tiles) * side**2, dtype=torch.long)
        return Plan(offsets, torch.ones(len(tiles) * self.info.tile_tokens, dtype=torch.bool))

    def _get_mm_fields_config(self, hf_inputs: BatchFeature, hf_processor_mm_kwargs: Any) -> dict[str, Any]:
        """On the CPU, the plan outlasts a hit in the prefix cache, and many blank pages take no room."""
        fields = {}
        for kind in PLACEHOLDERS:
            counts = hf_inputs.get(f"{kind}_count", torch.empty(0))
            by_tile = MultiModalFieldConfig.flat_from_sizes(kind, counts, keep_on_cpu=True)
            fields[f"{kind}_tiles"] = fields[f"{kind}_offsets"] = fields[f"{kind}_kept"] = by_tile
            fields[f"{kind}_count"] = fields[f"{kind}_ids"] = MultiModalFieldConfig.batched(kind, keep_on_cpu=True)
        return fields

    def _get_prompt_updates(self, mm_items: Any, hf_processor_mm_kwargs: Any, out_mm_kwargs: Any) -> Sequence[Any]:
        def content(kind: str, item: int) -> Kept:
            ids, kept = (out_mm_kwargs[kind][item][f"{kind}_{key}"].data for key in ("ids", "kept"))
            return Kept(ids.tolist(), left_out=int((~kept).sum()))

        return [
            PromptReplacement(kind, self.encode(text), partial(content, kind)) for kind, text in PLACEHOLDERS.items()
        ]

    def _apply_prompt_updates(
        self, token_ids: list[int], mm_prompt_updates: Mapping[str, Sequence[Any]]
    ) -> tuple[list[int], Mapping[str, list[PlaceholderFeaturesInfo]]]:
        """As text, since a video begins and ends with words, whose tokens merge with those around them.

        vLLM's own search would also take a video's first frame for a picture.
        """
        waiting = {
            PLACEHOLDERS[kind]: [update for update, *_ in updates]
            for kind, updates in mm_prompt_updates.items()
            if updates
        }
        if not waiting:
            return token_ids, {}
        pieces = re.split(f"({'|'.join(waiting)})", self.decode(token_ids))
        for placeholder, items in waiting.items():
            if len(items) != pieces.count(placeholder):
                raise ValueError(
                    f"The prompt has {pieces.count(placeholder)} of {placeholder}, and {len(items)} were given."
                )
        updates = [waiting[placeholder].pop(0) for placeholder in pieces[1::2]]
        pieces[1::2] = [self.decode(update.content.full) for update in updates]
        ids = self.encode("".join(pieces))
        token = self.info.get_hf_config().image_token_id

        visual = torch.tensor(ids) == token
        counts = [update.content.full.count(token) for update in updates]
        if visual.sum() != sum(counts):
            raise ValueError(f"The prompt has {IMAGE}, and no picture was given.")
        placeholders = defaultdict(list)
        for update, places in zip(updates, visual.nonzero().flatten().split(counts), strict=True):
            span = slice(int(places[0]), int(places[-1]) + 1)
            found = PlaceholderFeaturesInfo(update.modality, update.item_idx, span.start, ids[span], visual[span])
            placeholders[update.modality].append(found)
        return ids, placeholders
