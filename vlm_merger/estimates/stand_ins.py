"""What a dry run takes in place of the models and rows that are not there yet."""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from vlm_merger.checkpoints.assemble import Assembly, caps_of, config_of, inheriting_if_possible
from vlm_merger.checkpoints.hub import HUB_ID, model_folder
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.tiny import RANDOM_MODELS
from vlm_merger.data.media_files import Roots
from vlm_merger.data.sample import Media, Sample, Turn
from vlm_merger.data.store import Row, Store
from vlm_merger.estimates.estimate import Unknowns
from vlm_merger.families.family import Family
from vlm_merger.families.preprocessing import Preprocessing
from vlm_merger.families.qwen import joining as pouring
from vlm_merger.families.qwen import towers
from vlm_merger.families.qwen.preprocessing import read_pixels
from vlm_merger.model.errors import UserError
from vlm_merger.model.vlm import MergerConfig
from vlm_merger.support.files import read_json
from vlm_merger.support.settings import CONFIGS, Settings, read_yaml, validate

SHIPPED = CONFIGS / "shapes"
ROUGH_TOKENS = "Four characters make a token."


class Outline(ModelSource):
    def __init__(self, name: str, family: Family, config: MergerConfig, preprocessing: Preprocessing, folder: Path):
        super().__init__(name)
        self.family, self.config, self.preprocessing, self.pixels = family, config, preprocessing, preprocessing.pixels
        self.shapes, self.checkpoint, self.files = family.shapes(config, folder), None, folder

    def folder(self, weights: bool) -> Path:
        return self.files


def files_of(name: str, unknowns: Unknowns) -> Path:
    """The model's own files if they are here, or else our copy of its shapes, or else the hub's small files."""
    if (path := Path(name).expanduser()).exists():
        return path
    if path.name in RANDOM_MODELS and not (SHIPPED / (name := path.name)).is_dir():
        raise UserError(f"A dry run does not know the shapes of {name}, which the run itself makes.")
    repository, _, revision = name.partition("@")
    cached = (
        try_to_load_from_cache(repository, "config.json", revision=revision or None) if HUB_ID.fullmatch(name) else None
    )
    if isinstance(cached, str) and any(Path(cached).parent.glob("*.safetensors")):
        return Path(cached).parent
    if (shipped := SHIPPED / repository.replace("/", "--")).is_dir():
        if size := read_json(shipped / "config.json")["download_gb"]:
            unknowns.downloads[name] = size
            unknowns.assume(f"{name} is not downloaded, and has its published shapes.")
        return shipped
    folder = model_folder(name, weights=False)
    unknowns.assume(f"The weights of {name} are not downloaded, and are left out of the downloads and the disk.")
    return folder


def source_named(name: str, trust_remote_code: bool, unknowns: Unknowns) -> ModelSource:
    source = ModelSource(str(folder := files_of(name, unknowns)), trust_remote_code)
    if folder.parent != SHIPPED:
        return source
    unknowns.assume(ROUGH_TOKENS)
    rough = source.family.rough_preprocessing(folder, source.config, source.pixels)
    return Outline(name, source.family, source.config, rough, folder)


def outline_of(assembly: Assembly, retrofit: bool, unknowns: Unknowns) -> Outline:
    """What `assemble` would write. A retrofit inherits unless told."""
    assembly.check()
    family: Family
    if assembly.llm:
        folder, family = files_of(assembly.vision, unknowns), towers.FAMILY
        vision, language = towers.outline_vision(folder), towers.outline_language(files_of(assembly.llm, unknowns))
        pouring.trim(vision, language, assembly.deepstack, assembly.llm_layers)
        config = pouring.joint_config(vision, language, assembly.spec(), assembly.size)
        block = config.vision_config.patch_size * vision.config.get("spatial_merge_size", 2)
        preprocessing: Preprocessing = family.rough_preprocessing(folder, config, read_pixels(folder, block))
        unknowns.assume(ROUGH_TOKENS)
    else:
        source = source_named(assembly.vision, assembly.trust_remote_code, unknowns)
        if retrofit and assembly.inherit is None:
            assembly = inheriting_if_possible(assembly, source)
        folder, family, config = source.folder(weights=False), source.family, config_of(assembly, source)
        preprocessing = replace(source.preprocessing, size=assembly.size, elastic_sizes=config.spec.elastic_sizes)
    return Outline(assembly.vision, family, config, preprocessing.at(**caps_of(assembly, preprocessing)), folder)


TOKEN = " the"  # one token, whether they are counted or real
FPS = 30
ANSWER_TOKENS = 100  # of one that a model has yet to write


class Kind(Settings):
    rows: int
    media: list[str]
    rounds: int = 1
    question: int
    answer: int

    def __str__(self) -> str:
        sizes = ["{}×{} for {} s".format(*s) if len(s := size.split("x")) == 3 else "×".join(s) for size in self.media]
        media = f"{len(sizes)} pictures of {sizes[0]}" if len(sizes) > 1 else sizes[0]
        return f"{media} with {self.rounds * (self.question + self.answer)} tokens of text"

    @property
    def sample(self) -> Sample:
        media = [
            Media("video", [], False, height, width, seconds[0] * FPS, FPS)
            if seconds
            else Media("image", [], False, height, width)
            for width, height, *seconds in (map(int, size.split("x")) for size in self.media)
        ]
        turns = [Turn("user", [TOKEN * self.question]), Turn("assistant", [TOKEN * self.answer], True)] * self.rounds
        return Sample([Turn("user", [*[None] * len(media), *turns[0].parts]), *turns[1:]], media)


class Assumption(Settings):
    title: str
    download_gb: float = 0
    unpacked_gb: float = 0
    kinds: list[Kind]


def assumptions() -> dict[str, Assumption]:
    """By the path that the shipped configs use."""
    path = CONFIGS / "shapes" / "data.yaml"
    return {name: validate(Assumption, content, path) for name, content in read_yaml(path).items()}


class AssumedRows(Store):
    """It has a store's length and rows, and no files."""

    def __init__(self, name: str, assumption: Assumption, unknowns: Unknowns, rows: int | None = None) -> None:
        self.folder, self.samples = Path(name), [kind.sample for kind in assumption.kinds]
        self.ends = list(accumulate(kind.rows for kind in assumption.kinds))
        self.count, whole = rows or self.ends[-1], self.ends[-1]
        kinds = "; ".join(f"{kind.rows / whole:.0%} " * (kind.rows < whole) + str(kind) for kind in assumption.kinds)
        unknowns.assume(f"{name} is not prepared, and is {self.count:,} rows of {assumption.title}: {kinds}.")
        if assumption.download_gb:
            unknowns.downloads[assumption.title] = assumption.download_gb
            unknowns.unpacked[assumption.title] = assumption.unpacked_gb

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, position: int) -> Row:
        sample = self.samples[bisect_right(self.ends, position * self.ends[-1] // self.count)]
        return Row(sample, Roots(), "assumed", "an assumed row")

    def require_answers(self) -> None:
        pass

    def require_media(self) -> None:
        pass


class AnsweredRows(Store):
    """A real set, as if a model had written the answers that it lacks."""

    def __getitem__(self, position: int) -> Row:
        row = super().__getitem__(position)
        for turn in row.sample.open_answers:
            row.sample.turns[turn].parts = [TOKEN * ANSWER_TOKENS]
        return row

    def require_answers(self) -> None:
        pass


def is_prepared(data: str | Path) -> bool:
    return (Path(data) / "manifest.json").is_file()


def assumed_rows(data: str, unknowns: Unknowns) -> AssumedRows | None:
    """None for a set that is prepared, or that we know nothing of."""
    known = None if is_prepared(data) else assumptions().get(Path(data).as_posix())
    return AssumedRows(data, known, unknowns) if known else None
