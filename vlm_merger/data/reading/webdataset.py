from vlm_merger.data.reading.media_entries import natural_order as natural_order
