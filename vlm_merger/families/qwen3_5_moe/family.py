from vlm_merger.families.qwen import tiny
from vlm_merger.families.qwen.family import QwenFamily
from vlm_merger.families.qwen3_5_moe.modeling import MergerQwen3_5MoeForConditionalGeneration, stock

FAMILY = QwenFamily(
    stock.Qwen3_5MoeForConditionalGeneration, MergerQwen3_5MoeForConditionalGeneration, tiny.LINEAR | tiny.SHARED_EXPERT
)
