"""Continues two prompts with an export, as someone without vlm-merger would."""

import json
import sys

sys.modules["vlm_merger"] = None  # importing it now fails

import transformers  # noqa: E402

folder, *prompts = sys.argv[1:]
write = transformers.pipeline("text-generation", model=folder, trust_remote_code=True)
written = write(prompts, batch_size=2, max_new_tokens=9, do_sample=False, return_full_text=False)
print(json.dumps([transformers.__version__, *(answer[0]["generated_text"] for answer in written)]))
