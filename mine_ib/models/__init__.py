"""The Keras models: the information bottleneck, its default network, and the two GANs."""
