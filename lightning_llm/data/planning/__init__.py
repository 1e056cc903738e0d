"""Which records make each micro-batch of an epoch: a pure function of the seed and the data."""
