"""Callbacks and resume: everything that touches Lightning's internals."""
