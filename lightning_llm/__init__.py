"""Train language models on the stock Lightning Trainer, straight from raw files."""
