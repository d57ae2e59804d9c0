"""Estimating mutual information from paired samples."""
