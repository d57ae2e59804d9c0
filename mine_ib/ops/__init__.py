"""Variational bounds, Gaussian densities and random sampling, as functions of tensors."""
