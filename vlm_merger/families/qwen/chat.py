"""The conversation format: ChatML with Qwen's vision tokens."""

import re

from vlm_merger.families.template import ChatFormat

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
VISION_START, VISION_END = "<|vision_start|>", "<|vision_end|>"
IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"
CONTROL_TOKENS = [TURN_START, TURN_END, VISION_START, VISION_END, IMAGE, VIDEO]
TOKEN_KEYS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}

# The processor wraps each pair of frames in vision tokens itself, so a video gets none here.
TEMPLATE = """\
{%- for message in messages -%}
  {{- '<|im_start|>' + message.role + '\\n' -}}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- else -%}
    {%- for part in message.content -%}
      {%- set kind = part.type or (part | first) -%}
      {%- if kind in ('image', 'image_url') -%}
        {{- '<|vision_start|><|image_pad|><|vision_end|>' -}}
      {%- elif kind == 'video' -%}
        {{- '<|video_pad|>' -}}
      {%- elif kind == 'text' -%}
        {{- part.text -}}
      {%- else -%}
        {{- raise_exception('Unsupported content of type ' + kind) -}}
      {%- endif -%}
    {%- endfor -%}
  {%- endif -%}
  {{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\\n' -}}
{%- endif -%}
"""


MEDIA_MARKS = "(?:{})?(?:{}|{})(?:{})?".format(*map(re.escape, (VISION_START, IMAGE, VIDEO, VISION_END)))
FORMAT = ChatFormat(TEMPLATE, TURN_END, {"image": IMAGE, "video": VIDEO}, MEDIA_MARKS)
