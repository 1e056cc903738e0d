"""The callbacks of a run: its folder, its progress, and leaving on a signal."""
