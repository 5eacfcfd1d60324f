"""The settings that all training objectives share."""

import math
from abc import abstractmethod
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from gprm_jax.model.attention import Kernel
from gprm_jax.settings import Settings
from gprm_jax.train.programs import Loss


class TrainSettings(Settings):
    """The recipe keys that SFT, DPO and GRPO have in common."""

    steps: PositiveInt | None = None
    epochs: PositiveFloat = 1.0  # used only when `steps` is null
    batch_size: PositiveInt  # solutions for SFT, groups for GRPO, pairs for DPO
    learning_rate: PositiveFloat
    warmup_steps: NonNegativeInt = 0
    final_rate_share: float = Field(default=0.1, ge=0, le=1)
    adam_b1: float = Field(default=0.9, ge=0, lt=1)
    adam_b2: float = Field(default=0.95, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    row_length: PositiveInt = 4096
    rows_per_device: PositiveInt = 1
    remat: bool | Literal["all"] = True
    attention: Kernel | Literal["auto"] = "auto"
    validate_every: PositiveInt = 100
    validation_size: NonNegativeInt = 256
    checkpoint_every: PositiveInt = 100
    keep_checkpoints: PositiveInt = 2

    @property
    @abstractmethod
    def loss(self) -> Loss:
        """The loss that these settings train with."""

    def steps_for(self, records: int) -> int:
        """Return the number of training steps for a dataset of `records` records."""
        return self.steps or math.ceil(self.epochs * records / self.batch_size)
