"""Uses an elastic export as docs/elastic.md says, without vlm-merger. Arguments: folder, messages, result file."""

import json
import sys

sys.modules["vlm_merger"] = None  # importing it now fails

import torch  # noqa: E402
import transformers  # noqa: E402

folder, messages = sys.argv[1], json.loads(sys.argv[2])
model = transformers.AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True)
processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=True)


def inputs_of(**asked):
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, **settings, processor_kwargs=asked)


inputs = {
    "3 3": inputs_of(),
    "4 4": inputs_of(merge_size=4),
    "2 4": inputs_of(images_kwargs={"merge_size": 2}, videos_kwargs={"merge_size": 4}),
}
with torch.no_grad():
    found = {sizes: model(**batch).logits[0] for sizes, batch in inputs.items()}
found["beams"] = model.generate(**inputs["2 4"], num_beams=2, max_new_tokens=2)
pipe = transformers.pipeline("image-text-to-text", model=model, processor=processor)
processor.image_processor.merge_size, processor.video_processor.merge_size = 4, 2
found["4 2"] = pipe(text=messages, max_new_tokens=4, return_full_text=False)[0]["generated_text"]
torch.save(found, sys.argv[3])
