"""Solutions as text: traces, their steps, thoughts and chats. Nothing here imports JAX."""
