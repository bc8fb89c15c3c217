"""`evaluate`, `compare`, `retrofit` and `sweep`."""

from collections.abc import Mapping, Sequence
from typing import Any

from vlm_merger.api.arguments import Dtype, PathArgument, caps_of, given, path_of, plain, require_positive, several
from vlm_merger.api.asking import Loaded, load_lazily
from vlm_merger.api.results import Compared, Retrofitted, Scores, Swept
from vlm_merger.checkpoints.features import FeatureCache
from vlm_merger.data.sample import Split
from vlm_merger.evaluation import scoring
from vlm_merger.evaluation.benchmarks import Benchmarks, run_tasks
from vlm_merger.evaluation.metrics import METRICS, Metric
from vlm_merger.evaluation.server import Server
from vlm_merger.model.errors import UserError
from vlm_merger.search.groups import Unit
from vlm_merger.search.trials import Goal
from vlm_merger.support.files import read_json, write_json
from vlm_merger.support.ownership import claimed_file, is_result
from vlm_merger.support.reuse import Kept, kept_beside, set_aside
from vlm_merger.support.settings import validate
from vlm_merger.workflows import compare as comparing
from vlm_merger.workflows import retrofit as retrofitting
from vlm_merger.workflows import sweep as sweeping


def is_part_of(earlier: Mapping[str, Any], result: Mapping[str, Any]) -> bool:
    """Whether replacing the earlier result loses no answer."""
    answers = {key for key, value in earlier.get("kept", {}).items() if isinstance(value, list)}
    return bool(answers) and answers <= result["kept"].keys()


def evaluate(
    model: Loaded | PathArgument,
    data: PathArgument | None = None,
    out: PathArgument | None = None,
    *,
    tasks: str | Sequence[str] | None = None,
    split: Split | None = None,
    blind: bool = False,
    limit: int | None = None,
    batch_size: int = 16,
    max_new_tokens: int | None = None,
    media_root: PathArgument | None = None,
    include_path: PathArgument | None = None,
    system: str | None = None,
    feature_cache: PathArgument | None = None,
    cache_gb: float = 50,
    **loading: Any,
) -> Scores:
    """Scores a model on a prepared set, or on lmms-eval's `tasks`. With `out`, a JSON file, the same call resumes.

    `loading` goes to `load`, for a model that is not loaded yet or a server's URL.
    """
    require_positive(limit=limit, batch_size=batch_size, max_new_tokens=max_new_tokens)
    if bool(data) == bool(tasks):
        raise UserError("Give either --data DIR or --tasks NAMES.")
    if tasks and (blind or split or media_root):
        raise UserError("--blind, --split and --media-root go with --data.")
    if data and system:
        raise UserError("--system goes with --tasks. A prepared set's rows have their own system prompts.")
    if tasks and not out:
        raise UserError("Benchmarks need an `out`, beside which the tasks write their own files.")
    if isinstance(model, Loaded) and (loading or feature_cache):
        raise UserError(f"{', '.join(loading) or 'feature_cache'} cannot change a model that is already loaded.")

    if not isinstance(model, Loaded):
        cache = FeatureCache(folder=plain(feature_cache), max_gb=cache_gb) if feature_cache else None
        model = load_lazily(model, cache=cache, **loading)
    answerer = model.answerer

    def score(kept: Kept) -> Mapping[str, Any]:
        if tasks and out:
            if isinstance(answerer, Server):
                raise UserError("A server is scored on --data. For benchmarks, use lmms-eval's own OpenAI model.")
            own_tasks = path_of(include_path) if include_path else None
            settings = Benchmarks(",".join(several(tasks)), own_tasks, limit, max_new_tokens, system, batch_size)
            return run_tasks(answerer, settings, path_of(out), kept)
        store = scoring.evaluation_split(plain(data), split, plain(media_root))
        protocol = scoring.Protocol(batch_size, max_new_tokens, limit, blind)
        if isinstance(answerer, Server):
            return scoring.evaluate_served(answerer, store, protocol, kept)
        return scoring.evaluate(answerer, store, protocol, kept)

    if not out:
        return Scores(None, score(Kept()))
    file = path_of(out)
    with claimed_file(file, is_result):
        # A result carries what it was made from, so that deleting it leaves nothing behind.
        before = read_json(file) if file.exists() and file.stat().st_size else {}
        with kept_beside(file, before.get("kept")) as kept:
            result = {**score(kept), "kept": kept.used}
            if before and not is_part_of(before, result):
                set_aside(file)
            write_json(file, result)
    return Scores(file, result)


def compare(
    runs: PathArgument | Sequence[PathArgument] | Mapping[str, PathArgument],
    out: PathArgument,
    *,
    data: PathArgument | None = None,
    metric: Metric = "exact_match",
    baseline: str | None = None,
    paper: bool = False,
    max_new_tokens: int | None = None,
    pictures: bool = True,
    trust_remote_code: bool = False,
) -> Compared:
    """Studies, runs, models, results or sweeps, side by side. A mapping names the arms."""
    if metric not in METRICS:
        raise UserError(f"There is no metric {metric!r}. Choose from {', '.join(METRICS)}.")
    sources = [f"{name}={plain(run)}" for name, run in runs.items()] if isinstance(runs, Mapping) else several(runs)
    options = metric, baseline, paper, max_new_tokens, trust_remote_code, pictures
    return Compared(path_of(out), comparing.compare(plain(sources), path_of(out), plain(data), *options))


def retrofit(
    model: PathArgument,
    data: PathArgument,
    size: int | None = None,
    out: PathArgument | None = None,
    overrides: Sequence[str] = (),
    *,
    skip_repeats: bool = False,
    boldness: int | None = None,
    prompt: str | None = None,
    held_out: float | None = None,
    metric: Metric = "word_f1",
    limit: int = 500,
    max_new_tokens: int | None = None,
    max_pixels: int | None = None,
    media_root: PathArgument | None = None,
    ranks: int | None = None,
    pictures: bool = True,
    trust_remote_code: bool = False,
) -> Retrofitted:
    """Gives a model blocks of `size`, or lets it skip repeats, or both, and judges the result.

    `overrides` are key=value, for the training.
    """
    if out is None:
        raise UserError("A retrofit needs `out`, the folder to write.")
    require_positive(ranks=ranks)
    settings = given(
        model=model, data=data, size=size, prompt=prompt, held_out=held_out, metric=metric, limit=limit,
        max_new_tokens=max_new_tokens, max_pixels=max_pixels, media_root=media_root, overrides=several(overrides),
        pictures=pictures, skip_repeats=skip_repeats, boldness=boldness, trust_remote_code=trust_remote_code,
    )  # fmt: skip
    checked = validate(retrofitting.Retrofit, plain(settings), "retrofit")
    return Retrofitted(path_of(out), retrofitting.retrofit(checked, path_of(out), ranks))


def sweep_settings(
    max_pixels: int | None = None, max_frames: int | None = None, fps: float | None = None, **settings: Any
) -> sweeping.Sweep:
    caps = caps_of(max_pixels, max_frames, fps)
    return validate(sweeping.Sweep, plain(given(caps=caps, **settings)), "sweep")


def sweep(
    model: PathArgument | Sequence[PathArgument],
    data: PathArgument,
    out: PathArgument,
    keep: float = 0.95,
    *,
    prompt: str | None = None,
    minimise: Goal = "time",
    metric: Metric | None = None,
    split_by: Unit | None = None,
    visual_tokens: Sequence[int] = (),
    limit: int = 500,
    max_minutes: float | None = None,
    batch_size: int = 16,
    max_new_tokens: int | None = None,
    max_pixels: int | None = None,
    max_frames: int | None = None,
    fps: float | None = None,
    media_root: PathArgument | None = None,
    dtype: Dtype | None = None,
    pictures: bool = True,
    trust_remote_code: bool = False,
) -> Swept:
    """Finds the cheapest way to run a model that is shown to keep a share `keep` of its score, and exports it.

    Further models join the search. The same call goes on where it stopped.
    """
    settings = sweep_settings(
        models=several(model), data=data, keep=keep, prompt=prompt, minimise=minimise, metric=metric,
        split_by=split_by, visual_tokens=several(visual_tokens), limit=limit, max_minutes=max_minutes,
        batch_size=batch_size, max_new_tokens=max_new_tokens, max_pixels=max_pixels, max_frames=max_frames, fps=fps,
        media_root=media_root, dtype=dtype, pictures=pictures, trust_remote_code=trust_remote_code,
    )  # fmt: skip
    return Swept(path_of(out), sweeping.sweep(settings, path_of(out)))
