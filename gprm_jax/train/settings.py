"""The settings that all training objectives share."""

import math
from abc import abstractmethod
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from gprm_jax.model.attention import TPU_BLOCK, Kernel, TpuBlock
from gprm_jax.settings import Settings
from gprm_jax.train.programs import Loss

USUAL_ROW = 4096  # enough tokens to keep a chip busy while it gathers the next layer's weights


class TrainSettings(Settings):
    """The recipe keys that SFT, DPO and GRPO have in common."""

    together: ClassVar[int] = 1  # neighbouring records that a batch takes as one block

    steps: PositiveInt | None = None  # the stage's length in training steps
    epochs: PositiveFloat = 1.0  # its length if `steps` is null
    batch_size: PositiveInt  # solutions for SFT, groups for GRPO, pairs for DPO
    learning_rate: PositiveFloat  # the peak learning rate
    warmup_steps: NonNegativeInt = 0  # steps of linear warm-up
    # The share of the peak rate at which the cosine decay ends.
    final_rate_share: float = Field(default=0.1, ge=0, le=1)
    adam_b1: float = Field(default=0.9, ge=0, lt=1)  # AdamW's first decay rate
    adam_b2: float = Field(default=0.95, ge=0, lt=1)  # AdamW's second decay rate
    weight_decay: NonNegativeFloat = 0.0  # weight decay, except of norms and biases
    max_grad_norm: PositiveFloat = 1.0  # the norm at which gradients are clipped
    # Tokens in a packed row, which must fit a prompt and its answer. `auto` measures the data.
    row_length: PositiveInt | Literal["auto"] = "auto"
    rows_per_device: PositiveInt = 1  # rows on each device in a micro-batch
    # What a backward pass recomputes: what memory requires, `all`, or only cheap parts if false.
    remat: bool | Literal["all"] = True
    # The kernel: `fused`, `splash` or `blockwise`. On a TPU, `auto` tries them in that order.
    attention: Kernel | Literal["auto"] = "auto"
    # Tokens in a block of `fused` or `splash`: 128, 256, 512 or 1024. `gprm doctor` times them.
    attention_block: TpuBlock = TPU_BLOCK
    validate_every: PositiveInt = 100  # training steps between validations
    validation_size: NonNegativeInt = 256  # held-out examples for the validation loss or reward
    checkpoint_every: PositiveInt = 100  # training steps between checkpoints
    keep_checkpoints: PositiveInt = 2  # how many of the latest checkpoints stay

    @property
    @abstractmethod
    def loss(self) -> Loss:
        """The loss that these settings train with."""

    @property
    def row_tokens(self) -> int:
        """The tokens in a packed row, which are the usual number until a run has chosen one."""
        return USUAL_ROW if self.row_length == "auto" else self.row_length

    def steps_for(self, records: int) -> int:
        """Return the number of training steps for a dataset of `records` records."""
        return self.steps or math.ceil(self.epochs * records / self.batch_size)
