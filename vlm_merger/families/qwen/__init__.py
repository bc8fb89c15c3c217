"""What Qwen's model types share. Each has a folder of its own beside this one."""
