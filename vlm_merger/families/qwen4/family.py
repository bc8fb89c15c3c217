from vlm_merger.families.qwen import tiny
from vlm_merger.families.qwen.family import SparseQwenFamily
from vlm_merger.families.qwen4.modeling import MergerQwen4ForConditionalGeneration, stock

FAMILY = SparseQwenFamily(stock.Qwen4ForConditionalGeneration, MergerQwen4ForConditionalGeneration, tiny.INDEXED)
