"""Neural critics for `estimate_mi`."""
