"""How version 1 of a DataModule's state read its data.

A checkpoint's cursor counts those records, and its model has never seen those that were held out then. So a run that
began that way goes on that way.
"""
