"""The model card."""

from typing import Any

from jinja2 import Template

from vlm_merger.checkpoints.loading import merger_name
from vlm_merger.model.sizing import Resolution

CARD = Template(
    """\
---
library_name: transformers
pipeline_tag: image-text-to-text
tags: [vlm-merger]
---

# A vision-language model with the {{ merger }} merger

Made with vlm-merger. It has {{ "{:,}".format(parameters) }} parameters, and one visual token stands for {{ block }}×{{ block }} pixels.
Pictures are scaled to between {{ "{:,}".format([resolution.min_pixels, resolution.max_pixels] | min) }} and {{ "{:,}".format(resolution.max_pixels) }} pixels. \
Video is read at {{ resolution.fps }} frames a second, up to {{ resolution.max_frames }} frames.

{% if authors -%}
**This folder has the layout of TTR's authors, and needs their fork of transformers.** `vlm-merger export` converts it back.
{%- else -%}
{% if remote_code -%}
**Load it with `AutoModelForImageTextToText` and `trust_remote_code=True`.** The stock `Qwen3VLForConditionalGeneration`
has other mergers. It refuses this folder's config; a tool that forces it gets a wrong model.

{% endif -%}
```python
from transformers import pipeline

ask = pipeline("image-text-to-text", model="path/to/this/folder"{{ ", trust_remote_code=True" if remote_code }})
content = [{"type": "image", "image": "picture.jpg"}, {"type": "text", "text": "What is this?"}]
print(ask(text=[{"role": "user", "content": content}], return_full_text=False)[0]["generated_text"])
```
{%- endif %}

## Training

{% if history -%}
| stage | trained | steps | samples a step | learning rate |
|---|---|---|---|---|
{% for stage in history -%}
| {{ loop.index }} | {{ stage.trained | join(", ") }} | {{ stage.step }} of {{ stage.steps }} | {{ stage.batch_size }} | {{ stage.lr }} |
{% endfor %}
{%- elif history is none -%}
**The mergers are new and untrained,** so answers about pictures mean nothing yet.
{% else -%}
The weights were converted from another folder, unchanged.
{% endif %}
The licences of the source models and of the training data apply.
"""
)


def model_card(
    model: Any, resolution: Resolution, history: list[dict[str, Any]] | None, remote_code: bool, authors: bool
) -> str:
    vision = model.config.vision_config
    return CARD.render(
        merger=merger_name(model.config),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        block=vision.patch_size * vision.spatial_merge_size,
        resolution=resolution,
        history=history,
        remote_code=remote_code,
        authors=authors,
    )
