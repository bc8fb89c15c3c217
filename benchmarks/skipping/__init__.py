"""What skipping repeats saves and costs. docs/skipping-results.md has the commands and the results."""
