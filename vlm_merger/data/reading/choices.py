from vlm_merger.data.reading.answers import CHOOSE as CHOOSE
