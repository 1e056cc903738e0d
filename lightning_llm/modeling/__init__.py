"""Loading transformers models, and running them without wasted arithmetic."""
