# `vlm-merger demo --tiny`: a random Qwen3-VL that the demo writes itself. It shows that every joint works.
model: {vision: random-qwen3-vl, merger: ttr_conv, size: 3, projector_width: 256, projector_init: fan_in}
held_out: {words: 24, charts: 8, pairs: 8, videos: 8}
stage1:
  rows: {words: 160, charts: 80}
  captions: true
  changes: {batch_size: 8}
stage2:
  rows: {words: 240, charts: 160, pairs: 40, videos: 40}
  changes: {batch_size: 8, epochs: 3, lr: 3.0e-3}
