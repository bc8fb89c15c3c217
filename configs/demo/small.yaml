# `vlm-merger demo --from-scratch`: small pretrained towers. Each stage is the paper's config with these changes.
model:
  vision: google/siglip2-base-patch16-224
  llm: HuggingFaceTB/SmolLM2-135M-Instruct
  merger: ttr_conv
  size: 3
  # The paper's projector learns to read digits far more slowly at this scale.
  projector_width: 3072
  projector_init: fan_in
  min_pixels: 4096
  max_pixels: 147456
held_out: {words: 120, charts: 40, pairs: 40, videos: 40}
stage1:
  rows: {words: 2100, charts: 380}
  captions: true
  changes: {batch_size: 8, lr: 1.0e-3, min_lr: 1.0e-4}
stage2:
  rows: {words: 160, charts: 96, pairs: 112, videos: 112}
  changes: {batch_size: 8, lr: 1.0e-4, part_lr: {mergers: 2.0e-4}}
