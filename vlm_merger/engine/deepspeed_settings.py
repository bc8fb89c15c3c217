"""DeepSpeed's settings."""

from pathlib import Path
from typing import Any

from vlm_merger.engine.config import RunConfig
from vlm_merger.errors import UserError
from vlm_merger.files import read_json
from vlm_merger.settings import CONFIGS, merge

OURS = {
    "train_batch_size": None,
    "train_micro_batch_size_per_gpu": 1,  # the loop says where a step ends
    "gradient_accumulation_steps": 1,
    "fp16": {"enabled": False},
    "zero_force_ds_cpu_optimizer": False,  # offload steps the recipe's own AdamW, which is fused on a CPU too
    # Or the weights after one of odd size would not start at 16 bytes: products are then slow, and grouped_mm raises.
    "zero_optimization": {"parameter_alignment": True},
}


def deepspeed_settings(config: RunConfig) -> dict[str, Any]:
    path = Path(config.deepspeed or CONFIGS / "deepspeed" / f"zero{config.zero}.json")
    settings = read_json(path)
    if (stage := settings.get("zero_optimization", {}).get("stage")) != config.zero:
        raise UserError(f"{path} is for ZeRO stage {stage}, and zero is {config.zero}.")
    # The first two would replace the recipe's; the third picks an optimizer that applies non-finite gradients.
    for key in ("optimizer", "scheduler", "data_types"):
        if key in settings:
            raise UserError(f"{path} sets {key}, which the stage's config decides. Remove it.")
    bf16 = {"enabled": config.dtype == "bfloat16", "check_grad_overflow": True}
    return merge(settings, OURS | {"gradient_clipping": config.max_grad_norm, "bf16": bf16})


def offloads(config: RunConfig, what: str) -> bool:
    """Whether the user's settings keep the "optimizer", or each "param", off the GPU."""
    if not config.deepspeed:
        return False
    offload = deepspeed_settings(config)["zero_optimization"].get(f"offload_{what}") or {}
    return offload.get("device", "none") != "none"
