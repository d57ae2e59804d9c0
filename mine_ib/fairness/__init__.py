"""Hiding a sensitive attribute: its groups, penalty, certificate and release path."""
