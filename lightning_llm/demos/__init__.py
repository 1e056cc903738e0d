"""The data behind `demo://NAME`: each module here writes one file from what every Python has, with no download."""
