"""Text generation: the Generator contract, the local JAX engine and endpoints."""
