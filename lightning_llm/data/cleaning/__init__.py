"""What is left out of training: exact and near duplicates, and records that overlap a benchmark."""
