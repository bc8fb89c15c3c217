# The 345M recipe in small, for ten minutes on one core. As there, top_k blocks are a quarter of the length.
# Unlike the paper's models, it trains on needle problems, and only on their answers.
out: runs/lm-cpu
data: generated

model: {layers: 2, width: 64, mlp_width: 128, heads: 3, kv_heads: 1, head_width: 32, init_std: 0.1}
attention: {kind: ttr_conv, block: 16, window: 16, top_k: 4, calibration_rank: 8}
needles: {share: 1, answers_only: true}
ramp: {start: 48, share: 0.8}

length: 256
batch_size: 8
steps: 4500
lr: 5.0e-3
min_lr: 2.5e-4
warmup: 0.01
weight_decay: 0.1
dtype: float32
