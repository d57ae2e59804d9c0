"""The `Bottleneck` layer and its beta controllers."""
