from vlm_merger.support.files import csv_bytes as csv_bytes
