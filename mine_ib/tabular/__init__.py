"""scikit-learn estimators for tables: an ensemble backbone, followed by a bottleneck head."""
