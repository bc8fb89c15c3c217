"""The conversation format: ChatML with Qwen's vision tokens."""

import re

from vlm_merger.families.template import ChatFormat

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
VISION_START, VISION_END = "<|vision_start|>", "<|vision_end|>"
IMAGE, VIDEO = "<|image_pad|>", "<|video_pad|>"
CONTROL_TOKENS = [TURN_START, TURN_END, VISION_START, VISION_END, IMAGE, VIDEO]

# The processor wraps each pair of frames in vision tokens itself, so a video gets none here.
CONTENT = """\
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
"""
TURNS = (
    "{%- for message in messages -%}\n"
    "  {{- '<|im_start|>' + message.role + '\\n' -}}\n"
    f"{CONTENT}"
    "  {{- '<|im_end|>\\n' -}}\n"
    "{%- endfor -%}\n"
    "{%- if add_generation_prompt -%}\n"
    "  {{- '<|im_start|>assistant\\n' -}}\n"
    "{%- endif -%}\n"
)
# Makes every content one string, as a text model's template wants it.
AS_TEXT = (
    "{%- set flat = namespace(messages=[]) -%}\n"
    "{%- for message in messages -%}\n"
    "  {%- set text -%}{%- if message.content -%}\n"
    f"{CONTENT}"
    "  {%- endif -%}{%- endset -%}\n"
    "  {%- set flat.messages = flat.messages + [dict(message, content=text)] -%}\n"
    "{%- endfor -%}\n"
    "{%- set messages = flat.messages -%}\n"
)


def for_tools(template: str) -> str:
    """Our plain turns, and this template for a conversation with tools."""
    return "{%- if tools -%}\n" + template + "\n{%- else -%}\n" + TURNS + "{%- endif -%}\n"


TEMPLATE = for_tools("{{- raise_exception('This model has no format for tools.') -}}")


def from_text_model(source: str | None) -> str:
    """A text model's template would drop pictures, so it serves only for tools."""
    return for_tools(AS_TEXT + source) if source and "tools" in source and TURN_START in source else TEMPLATE


FORMAT = ChatFormat(
    template=TEMPLATE,
    turn_end=TURN_END,
    control_tokens=CONTROL_TOKENS,
    token_keys={
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "vision_start_token_id": VISION_START,
        "vision_end_token_id": VISION_END,
    },
    placeholders={"image": IMAGE, "video": VIDEO},
    media_pattern="(?:{})?(?:{}|{})(?:{})?".format(*map(re.escape, (VISION_START, IMAGE, VIDEO, VISION_END))),
)
