"""The decoder, token forests, sharding and model files."""
