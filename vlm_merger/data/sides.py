from vlm_merger.data.hashes import Hashes as Hashes
