"""From files to each rank's micro-batches. Knows no task and no Lightning."""
