"""File readers, column schemas, preprocessing, sample dependence and splitters."""
