"""SmolVLM2, and what it shares with the first SmolVLM, whose model type is idefics3."""
