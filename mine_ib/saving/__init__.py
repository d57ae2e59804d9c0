"""Serialization of layers, atomic file writes, and the stored formats of earlier releases."""
