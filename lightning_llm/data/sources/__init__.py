"""What to read: local files, demo data and remote files, and how they are listed."""
