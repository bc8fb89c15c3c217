from vlm_merger.checkpoints.hub import carry  # noqa: F401
