"""Flax NNX, made importable beside a newer JAX than it was released for."""

import jax
from jax._src import tree_util


class _TreeNodeTypes:
    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)


# Flax up to 0.12.12 imports this private name, which JAX 0.12.2 removed, and only asks what it
# holds. pip installs the two together, since Flax sets no upper bound.
vars(tree_util).setdefault("_registry", _TreeNodeTypes())

from flax import nnx  # noqa: E402

__all__ = ["nnx"]
