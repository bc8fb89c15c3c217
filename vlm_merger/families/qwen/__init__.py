"""Qwen3-VL and its successors: one ViT, one processor and M-RoPE, before language models of several kinds."""
