# GPRM-4B with LoRA, for a single chip such as Colab's. Every setting here is ours.
extends: gprm-4b
lora: {rank: 16, alpha: 32}
mesh: {fsdp: 1}  # so that the trainer, the reference and the sampler share one frozen base
sft: {batch_size: 16, learning_rate: 1.0e-4}
grpo: {batch_size: 16, learning_rate: 1.0e-5}
