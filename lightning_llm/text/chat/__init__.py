"""From a record's messages to the ids that a chat template gives, and which of them are trained."""
