"""A model as far as a dry run needs it: its shapes and its way of counting tokens, with no weights."""

from dataclasses import replace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from vlm_merger.checkpoints.assemble import Assembly, caps_of, config_of, inheriting_if_possible
from vlm_merger.checkpoints.hub import HUB_ID, model_folder
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.tiny import RANDOM_MODELS
from vlm_merger.errors import UserError
from vlm_merger.families.family import Family
from vlm_merger.families.preprocessing import Preprocessing
from vlm_merger.families.qwen.preprocessing import read_pixels
from vlm_merger.families.qwen3_vl import pouring, towers
from vlm_merger.families.vlm import MergerConfig
from vlm_merger.files import read_json
from vlm_merger.planning.bill import Unknowns
from vlm_merger.settings import CONFIGS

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
