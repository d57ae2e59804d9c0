"""Rate penalties. A new penalty subclasses `base.Penalty`."""
