"""The local Generator: continuous batching over a paged KV cache, on one host's devices."""
