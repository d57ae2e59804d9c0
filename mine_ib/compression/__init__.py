"""The codec that turns a trained encoder's codes into bytes."""
