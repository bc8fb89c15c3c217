# The paper's 1B model: 90.2B tokens. docs/language.md describes every key.
out: runs/lm-1b
data: HuggingFaceFW/fineweb-edu/sample/100BT  # our choice: the paper's sources suggest only the FineWeb family
tokenizer: allenai/Olmo-3-1025-7B
prepared: data/tokens

model: {layers: 16, width: 2048, mlp_width: 5632, heads: 16, kv_heads: 2, head_width: 128, tied: false, norm_eps: 1.0e-5}
attention:
  kind: ttr
  block: 64
  window: 512
  top_k: 32
  calibration_rank: 128
  rotate_summaries: false
  ridge_floor: 1.0e-4
  ridge_init: 1.0e-3

length: 8192
batch_size: 256
steps: 43000
lr: 3.0e-4
min_lr: 3.0e-5
warmup: 0.01
weight_decay: 0.1
dtype: auto # bfloat16, where the device has it
