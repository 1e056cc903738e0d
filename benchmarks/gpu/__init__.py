"""`make gpu-check`: tests, a kill and resume, and speed beside the peers, on one GPU and without a network."""
