"""Tokens, FLOPs, memory and hours, with no weights."""
