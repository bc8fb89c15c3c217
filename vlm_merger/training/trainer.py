from vlm_merger.training.train import StageTrainer  # noqa: F401
