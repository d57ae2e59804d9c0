"""The Keras layers: encoders, critics, MINE, decoders and losses."""
