from vlm_merger.data.reading.media_entries import with_frames as with_frames
