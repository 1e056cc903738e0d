"""Sampling from a model while it trains, or from an export."""
