"""`TaskModule`, and the objects that it holds."""
