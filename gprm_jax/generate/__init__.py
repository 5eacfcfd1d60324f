"""Text generation: the Generator contract and the local JAX engine."""
