"""Training and measuring runs, here or on a cluster."""
