"""The functions that `vlm_merger` offers, and that the commands call. docs/python.md describes them."""
