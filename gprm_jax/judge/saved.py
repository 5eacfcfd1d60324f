"""The protocol and the fitted threshold that are saved with a judge's weights."""

from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.model.io.stored import PROTOCOL_FILE, THRESHOLD_FILE, FittedThreshold, StoredModel


def saved_protocol(model: StoredModel) -> Protocol | None:
    """Return the protocol saved with `model`, or None if it has none or only an assumed one."""
    return Protocol.saved_with(model)


def protocol_files(protocol: Protocol, assumed: bool = False) -> dict[str, bytes]:
    """Return the files, by name, that save a protocol beside a model's weights."""
    return protocol.files(assumed)


def judge_files(model: StoredModel) -> dict[str, bytes]:
    """Return the protocol and threshold files that go with a copy of these weights."""
    return {k: v for k, v in model.assets().items() if k in (PROTOCOL_FILE, THRESHOLD_FILE)}


def fitted_threshold(model: StoredModel) -> FittedThreshold | None:
    """Return the threshold that was fitted to these weights, in a run or before an export."""
    return model.fitted_threshold()


def save_threshold(model: StoredModel, fitted: FittedThreshold | None) -> None:
    """Give a checkpoint's weights a threshold of their own, or with None take it away."""
    model.save_threshold(fitted)
