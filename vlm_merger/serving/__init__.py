"""The vLLM plugin. It runs in vLLM's environment, so it imports only what an export carries, and vLLM."""
