"""The mesh's axes, and the letters by which an array says how it is sharded over them.

The letters are also the suffixes of arrays' names: B batch rows, T tokens, D hidden size, N query
heads, K key-value heads, G query heads per key-value head, H head size, F feed-forward size, V
vocabulary, L layers, R LoRA rank; I and O are a projection's input and output.
"""

from typing import Any

from jax.sharding import PartitionSpec as P

AXES = ("data", "fsdp", "tensor")
ROWS = ("data", "fsdp")  # the axes that shard a batch's rows

_SPLIT_BY: dict[str, Any] = {
    "B": ROWS,
    "D": "fsdp",
    "N": "tensor",
    "K": "tensor",
    "F": "tensor",
    "V": "tensor",
}


def split(dimensions: str) -> P:
    """Return the PartitionSpec of an array, given one letter for each of its dimensions.

    The tensor axis shards N, K, F and V. The FSDP axis shards the batch (B) if the array has one,
    and otherwise the hidden dimension (D). No other letter is sharded, nor is `_`.
    """
    if "B" in dimensions:
        dimensions = dimensions.replace("D", "_")
    return P(*(_SPLIT_BY.get(letter) for letter in dimensions))
