"""`budget`. It stands apart, since without a model it needs no transformers."""

from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from vlm_merger.api.arguments import PathArgument, caps_of, given, path_of, plain, require_positive, several
from vlm_merger.api.results import Budget
from vlm_merger.data.media import Reader
from vlm_merger.data.reading.media_entries import with_frames
from vlm_merger.data.sample import Kind, Media
from vlm_merger.data.store import Store
from vlm_merger.estimates import budget as budgeting
from vlm_merger.estimates.workload import Workload, parse_size
from vlm_merger.families.shapes import Shapes
from vlm_merger.model.errors import UserError
from vlm_merger.model.pictures import upright_size
from vlm_merger.model.sizing import Resolution
from vlm_merger.reports import budget as budget_views


def media_of(what: PathArgument | Image.Image, kind: Kind, fps: float) -> list[Media]:
    """A file may hold several pages."""
    if isinstance(what, Image.Image):
        return [Media(kind, [], False, *upright_size(what))]
    if isinstance(what, str) and not (what and path_of(what).exists()):
        return [parse_size(what, kind, fps)]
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
    plot: PathArgument | None = None,
    trust_remote_code: bool = False,
) -> Budget:
    """Each merger's tokens, FLOPs and KV cache, for a picture or "WxH", a video or "WxHxFRAMES", or a prepared set."""
    require_positive(max_visual_tokens=max_visual_tokens)
    caps = caps_of(max_pixels, max_frames, fps)
    inputs = given(image=image, video=video, data=data)
    if len(inputs) > 1 or not (inputs or max_visual_tokens):
        raise UserError("Give one of --image WxH, --video WxHxFRAMES and --data DIR, or --max-visual-tokens N alone.")
    if plot:
        from vlm_merger.reports.drawing import require_picture_file

        require_picture_file(path_of(plot))
    shapes, resolution = Shapes(), Resolution()
    if model:
        from vlm_merger.checkpoints.loading import ModelSource

        source = ModelSource(plain(model), trust_remote_code)
        shapes, resolution = source.shapes, source.pixels.resolution
    resolution = replace(resolution, **caps)
    kind, what = next(iter(inputs.items()), ("image", "1152x1152"))
    if kind == "data":
        store = Store(what, "train") or Store(what, "held_out")
        workload = Workload.of(store[position].sample.media for position in range(len(store)))
    else:
        workload = Workload.of([media_of(what, "video" if kind == "video" else "image", resolution.fps)])
    rows = budgeting.budget(workload, shapes, resolution, several(sizes), several(mergers), max_visual_tokens)
    if plot:
        name = "{}x{}".format(*what.size) if isinstance(what, Image.Image) else plain(what)
        budget_views.plot(rows, f"{kind} {name}, at the shapes of {plain(model) or 'the 4B recipe'}", path_of(plot))
    return Budget(rows, bool(inputs))
