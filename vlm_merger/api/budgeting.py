"""`budget`. It stands apart, since without a model it needs no transformers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from PIL import Image

from vlm_merger.api.arguments import PathArgument, caps_of, given, path_of, plain, require_positive, several
from vlm_merger.api.results import Budget
from vlm_merger.data.media import Reader
from vlm_merger.data.reading.media_entries import with_frames
from vlm_merger.data.sample import Kind, Media
from vlm_merger.data.store import Store
from vlm_merger.estimates import budget as budgeting
from vlm_merger.estimates.skipping import PlanCost, cost_of
from vlm_merger.estimates.workload import Workload, parse_size
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.errors import UserError
from vlm_merger.model.pictures import upright_size
from vlm_merger.model.plan import boldness_of
from vlm_merger.model.sizing import Resolution
from vlm_merger.reports import budget as budget_views
from vlm_merger.support.terminal import log

if TYPE_CHECKING:
    from vlm_merger.checkpoints.loading import ModelSource
    from vlm_merger.families.encoder import Encoder

PLANNED_ROWS = 200  # of a set, whose pixels are read


def is_size(what: PathArgument | Image.Image) -> bool:
    return isinstance(what, str) and not (what and path_of(what).exists())


def planned_cost(
    kind: str, what: Any, source: "ModelSource | None", shapes: Shapes, resolution: Resolution
) -> tuple[PlanCost, int]:
    """Of an image, a video or some rows of data, and how many samples that is. No `source` is the 4B recipe."""
    from vlm_merger.evaluation.inspection import samples_of
    from vlm_merger.families.qwen.encoder import QwenEncoder
    from vlm_merger.families.tiny import counting_tokenizer

    encoder: Encoder
    if source:
        source.config.spec.require_plannable()
        pixels = replace(source.pixels, resolution=resolution)
        encoder = source.family.rough_preprocessing(source.folder(weights=False), source.config, pixels).encoder()
    else:
        tokenizer = counting_tokenizer(QwenEncoder.chat)
        encoder = QwenEncoder(tokenizer, resolution, shapes.vision.patch_size, shapes.vision.spatial_merge_size)
    images, videos = ([what] if kind == wanted else [] for wanted in ("image", "video"))
    samples = samples_of(images, videos, plain(what) if kind == "data" else None, PLANNED_ROWS)
    return cost_of((encoder.encode(encoder.layout(sample), reader) for sample, reader in samples), shapes), len(samples)


def media_of(what: PathArgument | Image.Image, kind: Kind, fps: float) -> list[Media]:
    """A file may hold several pages."""
    if isinstance(what, Image.Image):
        return [Media(kind, [], False, *upright_size(what))]
    if is_size(what):
        return [parse_size(str(what), kind, fps)]
    return Reader().contents(with_frames(Media(kind, [{"path": str(path_of(what))}]), path_of("")))


def budget(
    image: PathArgument | Image.Image | None = None,
    *,
    video: PathArgument | None = None,
    data: PathArgument | None = None,
    max_visual_tokens: int | None = None,
    model: PathArgument | None = None,
    mergers: Sequence[str] = budgeting.PAPER_KINDS,
    sizes: Sequence[int] = (),
    max_pixels: int | None = None,
    max_frames: int | None = None,
    fps: float | None = None,
    skip_repeats: bool = False,
    boldness: int | None = None,
    plot: PathArgument | None = None,
    trust_remote_code: bool = False,
) -> Budget:
    """Each merger's tokens, FLOPs and KV cache, for a picture or "WxH", a video or "WxHxFRAMES", or a prepared set.

    Where the model skips repeats, or `skip_repeats` asks what it would save, real media get one more row.
    """
    require_positive(max_visual_tokens=max_visual_tokens)
    caps = caps_of(max_pixels, max_frames, fps)
    inputs = given(image=image, video=video, data=data)
    if len(inputs) > 1 or not (inputs or max_visual_tokens):
        raise UserError("Give one of --image WxH, --video WxHxFRAMES and --data DIR, or --max-visual-tokens N alone.")
    if plot:
        from vlm_merger.reports.drawing import require_picture_file

        require_picture_file(path_of(plot))
    shapes, resolution, source = Shapes(), Resolution(), None
    if model:
        from vlm_merger.checkpoints.loading import ModelSource

        source = ModelSource(plain(model), trust_remote_code)
        shapes, resolution = source.shapes, source.pixels.resolution
    resolution = replace(resolution, **caps, boldness=boldness_of(resolution.boldness, skip_repeats, boldness))
    kind, what = next(iter(inputs.items()), ("image", "1152x1152"))
    if kind == "data":
        store = Store(what, "train") or Store(what, "held_out")
        workload = Workload.of(store[position].sample.media for position in range(len(store)))
    else:
        workload = Workload.of([media_of(what, "video" if kind == "video" else "image", resolution.fps)])
    rows = budgeting.budget(workload, shapes, resolution, several(sizes), several(mergers), max_visual_tokens)
    if resolution.boldness and inputs and not is_size(what):
        cost, read = planned_cost(kind, what, source, shapes, resolution)
        rows.append(budgeting.skipping_row(rows, shapes, resolution, cost, read))
    elif skip_repeats or boldness:
        raise UserError("What repeats depends on the pixels. Give a picture, a video or a prepared set, and no size.")
    elif resolution.boldness:
        log.print("This model skips repeats, so these are upper bounds. Give a real picture to see what it saves.")
    if plot:
        name = "{}x{}".format(*what.size) if isinstance(what, Image.Image) else plain(what)
        budget_views.plot(rows, f"{kind} {name}, at the shapes of {plain(model) or 'the 4B recipe'}", path_of(plot))
    return Budget(rows, bool(inputs))
