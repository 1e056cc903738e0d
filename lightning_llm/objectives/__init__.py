"""Losses and schedules, as pure functions."""
