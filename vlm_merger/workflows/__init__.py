"""The commands that are lists of steps."""
