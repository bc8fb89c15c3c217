# The paper's 345M model: 31.5B tokens. docs/language.md describes every key.
out: runs/lm-345m
data: HuggingFaceFW/fineweb-edu/sample/100BT  # our choice: the paper's sources suggest only the FineWeb family
tokenizer: allenai/Olmo-3-1025-7B
prepared: data/tokens

model: {layers: 16, width: 1024, mlp_width: 4096, heads: 16, kv_heads: 2, head_width: 64, tied: true, norm_eps: 1.0e-6}
attention:
  kind: ttr_conv
  block: 64
  window: 512
  top_k: 32
  calibration_rank: 64
  ridge_floor: 0.01
  ridge_init: 0.1

length: 8192
batch_size: 128
steps: 30000
lr: 3.0e-4
min_lr: 3.0e-4
warmup: 0.007
weight_decay: 0.01
dtype: auto # bfloat16, where the device has it
