"""The base class of the models, and the components of its training loop."""
