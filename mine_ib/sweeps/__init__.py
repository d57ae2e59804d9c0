"""Sweeps, which train one model for each β or target rate to trace the information curve."""
