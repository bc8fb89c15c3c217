"""From annotation files and folders to `Sample`s."""
