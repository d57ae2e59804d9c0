"""Argument checks, tensor conversions, and the private Keras names that the package uses."""
