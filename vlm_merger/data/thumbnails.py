from vlm_merger.data.media import data_url as data_url
from vlm_merger.data.media import thumbnails_of as thumbnails_of
