"""Feature selection with the distributed information bottleneck: one channel per column."""
