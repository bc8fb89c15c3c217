# `vlm-merger demo --tiny`: a random Qwen3-VL that the demo writes itself. It learns colours, and little else.
model: {vision: random-qwen3-vl, merger: ttr_conv, size: 3, projector_width: 256, projector_init: fan_in}
held_out: {words: 90, charts: 30, pairs: 8, videos: 8}
stage1:
  rows: {words: 80, charts: 40}
  captions: true
  changes: {batch_size: 8}
stage2:
  rows: {words: 1500, charts: 800, pairs: 50, videos: 50}
  changes: {batch_size: 8, lr: 1.5e-3}
