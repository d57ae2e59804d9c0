"""Bounds on the rate and relevance of a trained encoder, from held-out data and no critic."""
