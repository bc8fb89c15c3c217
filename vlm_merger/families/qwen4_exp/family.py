from vlm_merger.families.qwen import tiny
from vlm_merger.families.qwen.family import SparseQwenFamily
from vlm_merger.families.qwen4_exp.modeling import MergerQwen4ExpForConditionalGeneration, stock

FAMILY = SparseQwenFamily(
    stock.Qwen4ExpForConditionalGeneration,
    MergerQwen4ExpForConditionalGeneration,
    tiny.INDEXED | tiny.SHARED_EXPERT | tiny.NGRAMS,
)
