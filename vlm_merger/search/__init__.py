"""Finds the cheapest way to run a model that keeps its answers. docs/sweep.md states the method."""
