# Offline, in about a minute: enough to learn to copy a number from far outside the window.
out: runs/lm-tiny
data: generated

model: {layers: 2, width: 64, mlp_width: 128, heads: 2, kv_heads: 1, head_width: 32, init_std: 0.1}
attention: {kind: ttr_conv, block: 16, window: 16, top_k: 2, calibration_rank: 8}
needles: {share: 1, answers_only: true}
ramp: {start: 42, share: 1}

length: 96
batch_size: 28
steps: 450
lr: 4.0e-3
min_lr: 1.0e-3
weight_decay: 0.1
dtype: float32
