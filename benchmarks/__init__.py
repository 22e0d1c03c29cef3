"""Timing each thing that a user calls, beside the peers and on equal work."""
