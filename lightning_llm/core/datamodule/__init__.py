"""`TaskDataModule`, and the objects that it holds."""
