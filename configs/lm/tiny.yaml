# Offline, in about a minute: enough to learn to copy a number from far outside the window.
out: runs/lm-tiny
data: generated

model: {layers: 2, width: 64, mlp_width: 128, heads: 2, kv_heads: 1, head_width: 32, init_std: 0.1}
attention: {kind: ttr_conv, block: 16, window: 16, top_k: 3, calibration_rank: 8}
needles: {share: 1, answers_only: true}
ramp: {start: 48, share: 1}

length: 160
batch_size: 8
steps: 500
lr: 5.0e-3
min_lr: 3.0e-4
dtype: float32
