from vlm_merger.families.family import Segments  # noqa: F401
