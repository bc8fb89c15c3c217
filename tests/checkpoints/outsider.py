"""Uses exports as someone without vlm-merger would. Reads cases from a JSON file, and writes tensors beside it."""

import json
import sys

for name in ("vlm_merger", "av", "pypdfium2"):
    sys.modules[name] = None  # importing it now fails

import torch  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

with open(sys.argv[1]) as file:
    cases = json.load(file)
results, facts = {}, {"version": transformers.__version__}
for name, case in cases.items():
    trust = {"trust_remote_code": case["remote"]}
    model = transformers.AutoModelForImageTextToText.from_pretrained(case["folder"], **trust)
    processor = transformers.AutoProcessor.from_pretrained(case["folder"], **trust)
    pipe = transformers.pipeline("image-text-to-text", model=case["folder"], **trust)
    facts[name] = {"class": type(model).__name__, "answers": []}
    for number, messages in enumerate(case["conversations"]):
        if any(part["type"] == "video" for part in messages[0]["content"]) and not sys.modules.get("av", True):
            del sys.modules["av"]  # only now is it needed
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        with torch.no_grad():
            results[f"{name} {number}"] = model(**inputs).logits[0]
        seen = []
        hook = pipe.model.lm_head.register_forward_hook(
            lambda _, __, logits, seen=seen: seen.append(logits[0, -1].clone())
        )
        answer = pipe(text=messages, max_new_tokens=4, return_full_text=False, generate_kwargs={"do_sample": False})
        hook.remove()
        results[f"{name} {number} pipeline"] = seen[0]
        facts[name]["answers"].append(answer[0]["generated_text"])
    if case["remote"]:
        facts[name]["base"] = type(
            transformers.AutoModel.from_pretrained(case["folder"], **trust).visual.merger
        ).__name__
        try:
            transformers.Qwen3VLForConditionalGeneration.from_pretrained(case["folder"])
        except Exception as error:
            facts[name]["stock"] = str(error)
        model.save_pretrained(again := f"{sys.argv[1]}-{name}")
        processor.save_pretrained(again)
save_file(results, f"{sys.argv[1]}.safetensors", {"facts": json.dumps(facts)})
