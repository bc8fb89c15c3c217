"""Runs exports without vlm-merger. Reads cases from a JSON file, and writes their inputs and logits beside it."""

import json
import sys

sys.modules["vlm_merger"] = None  # importing it now fails

import torch  # noqa: E402
import transformers  # noqa: E402

with open(sys.argv[1]) as file:
    cases = json.load(file)
found = {}
for name, case in cases.items():
    trust = {"trust_remote_code": case["remote"]}
    model = transformers.AutoModelForImageTextToText.from_pretrained(case["folder"], **trust)
    processor = transformers.AutoProcessor.from_pretrained(case["folder"], **trust)
    inputs = processor.apply_chat_template(
        case["messages"],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=case["options"],
    )
    with torch.no_grad():
        logits = model(**inputs).logits[0]
    written = model.generate(**inputs, max_new_tokens=3, do_sample=False)[0, len(logits) :]
    answer = processor.decode(written, skip_special_tokens=True).strip()
    found[name] = {"class": type(model).__name__, "ids": inputs["input_ids"][0], "logits": logits, "answer": answer}
torch.save(found, f"{sys.argv[1]}.pt")
