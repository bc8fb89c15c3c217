from vlm_merger.families.idefics3.modeling import MergerIdefics3ForConditionalGeneration, stock
from vlm_merger.families.smolvlm.family import SmolFamily

FAMILY = SmolFamily(stock.Idefics3ForConditionalGeneration, MergerIdefics3ForConditionalGeneration, stock_video=False)
