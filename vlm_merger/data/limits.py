"""What a row may hold. Each limit lies above what the published sets need; docs/data.md lists them."""

from vlm_merger.model import pictures

MAX_ROW_CHARACTERS = 64 * 2**20  # of JSON, inline pictures included
MAX_TEXT_CHARACTERS = 2_000_000
MAX_NESTING = 32
MAX_MEDIA = 1_024  # pictures and videos in a row
MAX_STILLS = 100_000  # frames of a video given as pictures
MAX_PIXELS = pictures.MAX_PIXELS  # of a picture or a frame
MAX_BYTES = 2**30  # of an archive's member or a download, which are held in memory
DECODE_SECONDS = 120.0
