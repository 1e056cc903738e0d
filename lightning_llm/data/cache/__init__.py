"""Shards once they are encoded, in a folder of bounded size that ranks and runs share."""
