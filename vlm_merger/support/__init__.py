"""Plumbing: files, locks, ownership, settings and the terminal."""
