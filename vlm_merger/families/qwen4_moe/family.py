from vlm_merger.families.qwen import tiny
from vlm_merger.families.qwen.family import SparseQwenFamily
from vlm_merger.families.qwen4_moe.modeling import MergerQwen4MoeForConditionalGeneration, stock

FAMILY = SparseQwenFamily(
    stock.Qwen4MoeForConditionalGeneration,
    MergerQwen4MoeForConditionalGeneration,
    tiny.INDEXED | tiny.SHARED_EXPERT | tiny.NGRAMS,
)
