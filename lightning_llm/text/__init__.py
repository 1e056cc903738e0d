"""Tokenizers, and text records as token ids."""
