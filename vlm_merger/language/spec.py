"""The settings of one attention layer."""

from dataclasses import dataclass

from vlm_merger.errors import UserError

KINDS = ("full", "window", "mean", "concat", "attention", "ttr", "ttr_conv")


@dataclass(frozen=True)
class AttentionSpec:
    """The defaults are the paper's 345M model. All kinds but `full` and `window` name the summary of a block."""

    kind: str = "ttr_conv"
    width: int = 1024
    heads: int = 16
    kv_heads: int = 2
    head_width: int = 64
    block: int = 64
    window: int = 512  # the least that a query sees; it reaches back to the start of a block
    top_k: int = 32
    sink: bool = True
    calibration_rank: int = 64
    rotate_summaries: bool = True
    ridge_floor: float = 0.01
    ridge_init: float = 0.1
    rope_theta: float = 10_000.0
    train_length: int = 8192

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise UserError(f"Unknown attention {self.kind!r}. Choose from {', '.join(KINDS)}.")
        if self.kv_heads < 1 or self.heads % self.kv_heads or self.head_width % 2:
            raise UserError("kv_heads must divide heads, and head_width must be even.")
        if self.block < 2 or self.window < 1 or self.top_k < 0:
            raise UserError("Expected block ≥ 2, window ≥ 1 and top_k ≥ 0.")

    @property
    def retrieves(self) -> bool:
        return self.kind not in ("full", "window")

    def far_blocks(self, position: int) -> int:
        """How many blocks lie before this position's window."""
        return max(0, (position - self.window + 1) // self.block)
