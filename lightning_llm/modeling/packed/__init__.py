"""Running a model on sequences that lie end to end in one row, without padding or whole logits."""
