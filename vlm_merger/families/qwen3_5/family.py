from vlm_merger.families.qwen import tiny
from vlm_merger.families.qwen.family import QwenFamily
from vlm_merger.families.qwen3_5.modeling import MergerQwen3_5ForConditionalGeneration, stock

FAMILY = QwenFamily(stock.Qwen3_5ForConditionalGeneration, MergerQwen3_5ForConditionalGeneration, tiny.LINEAR)
