"""From annotation files to prepared sets, and from those to the samples of each step."""
