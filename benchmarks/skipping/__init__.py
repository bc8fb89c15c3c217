"""What skipping repeats saves and costs. docs/skipping.md has the commands and the results."""
