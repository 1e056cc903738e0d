"""What a run will cost, known before it starts and without its weights."""
