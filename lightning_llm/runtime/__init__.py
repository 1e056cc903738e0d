"""Running under Lightning: callbacks, strategies, checkpoints, and work that all ranks share."""
