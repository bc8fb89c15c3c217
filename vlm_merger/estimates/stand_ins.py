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
from vlm_merger.model.errors import UserError
from vlm_merger.model.vlm import MergerConfig
from vlm_merger.support.files import read_json
from vlm_merger.support.settings import CONFIGS, Settings, read_yaml, validate

SHIPPED = CONFIGS / "shapes"
ROUGH_TOKENS = "Four characters make a token."
TOKEN = " the"  # one token, whether they are counted or real
FPS = 30
ANSWER_TOKENS = 100  # of one that a model has yet to write


class Outline(ModelSource):
    """A model that has shapes and no weights."""

    def __init__(self, name: str, family: Family, config: MergerConfig, preprocessing: Preprocessing, folder: Path):
        super().__init__(name)
        self.family = family
        self.config = config
        self.preprocessing = preprocessing
        self.pixels = preprocessing.pixels
        self.shapes = family.shapes(config, folder)
        self.checkpoint = None
        self.files = folder

    def folder(self, weights: bool) -> Path:
        return self.files


def files_of(name: str, unknowns: Unknowns) -> Path:
    """The model's own files if they are here, or else our copy of its shapes, or else the hub's small files."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    if path.name in RANDOM_MODELS:
        name = path.name
        if not (SHIPPED / name).is_dir():
            raise UserError(f"A dry run does not know the shapes of {name}, which the run itself makes.")
    repository, _, revision = name.partition("@")
    if HUB_ID.fullmatch(name):
        cached = try_to_load_from_cache(repository, "config.json", revision=revision or None)
        if isinstance(cached, str) and any(Path(cached).parent.glob("*.safetensors")):
            return Path(cached).parent
    shipped = SHIPPED / repository.replace("/", "--")
    if shipped.is_dir():
        size = read_json(shipped / "config.json")["download_gb"]
        if size:
            unknowns.downloads[name] = size
            unknowns.assume(f"{name} is not downloaded, and has its published shapes.")
        return shipped
    folder = model_folder(name, weights=False)
    unknowns.assume(f"The weights of {name} are not downloaded, and are left out of the downloads and the disk.")
    return folder


def source_named(name: str, trust_remote_code: bool, unknowns: Unknowns) -> ModelSource:
    folder = files_of(name, unknowns)
    source = ModelSource(str(folder), trust_remote_code)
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
        joint = assembly.joint(files_of(assembly.vision, unknowns), files_of(assembly.llm, unknowns))
        family = joint.family
        folder = joint.vision
        config = joint.config()
        preprocessing: Preprocessing = family.rough_preprocessing(folder, config, joint.pixels())
        unknowns.assume(ROUGH_TOKENS)
    else:
        source = source_named(assembly.vision, assembly.trust_remote_code, unknowns)
        if retrofit and assembly.inherit is None:
            assembly = inheriting_if_possible(assembly, source)
        family = source.family
        folder = source.folder(weights=False)
        config = config_of(assembly, source)
        preprocessing = replace(source.preprocessing, size=assembly.size, elastic_sizes=config.spec.elastic_sizes)
    return Outline(assembly.vision, family, config, preprocessing.at(**caps_of(assembly, preprocessing)), folder)


class RowKind(Settings):
    rows: int
    media: list[str]  # each WxH, or WxHxSECONDS
    rounds: int = 1
    question: int
    answer: int

    def __str__(self) -> str:
        width, height, *seconds = self.media[0].split("x")
        media = f"{width}×{height} for {seconds[0]} s" if seconds else f"{width}×{height}"
        if len(self.media) > 1:
            media = f"{len(self.media)} pictures of {media}"
        return f"{media} with {self.rounds * (self.question + self.answer)} tokens of text"

    @property
    def sample(self) -> Sample:
        media = []
        for size in self.media:
            width, height, *seconds = map(int, size.split("x"))
            if seconds:
                media.append(Media("video", [], height=height, width=width, frames=seconds[0] * FPS, fps=FPS))
            else:
                media.append(Media("image", [], height=height, width=width))
        turns = [Turn("user", [TOKEN * self.question]), Turn("assistant", [TOKEN * self.answer], True)] * self.rounds
        return Sample([Turn("user", [*[None] * len(media), *turns[0].parts]), *turns[1:]], media)


class Assumption(Settings):
    title: str
    download_gb: float = 0
    unpacked_gb: float = 0
    kinds: list[RowKind]


def assumptions() -> dict[str, Assumption]:
    """By the path that the shipped configs use."""
    path = SHIPPED / "data.yaml"
    return {name: validate(Assumption, content, path) for name, content in read_yaml(path).items()}


class AssumedRows(Store):
    """It has a store's length and rows, and no files."""

    def __init__(self, name: str, assumption: Assumption, unknowns: Unknowns, rows: int | None = None) -> None:
        self.folder = Path(name)
        self.samples = [kind.sample for kind in assumption.kinds]
        self.ends = list(accumulate(kind.rows for kind in assumption.kinds))
        whole = self.ends[-1]
        self.count = rows or whole
        kinds = "; ".join(f"{k.rows / whole:.0%} {k}" if k.rows < whole else str(k) for k in assumption.kinds)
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
