"""A model's architecture, read from a Hugging Face `config.json` without assuming any size."""

from typing import Any, Literal, Self, get_args

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from gprm_jax.errors import InputError
from gprm_jax.settings import Settings

_COPIED_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "max_position_embeddings",
    "tie_word_embeddings",
)


ScalarHeadKind = Literal["qwen-prm", "skywork-prm", "token-classifier"]


class Yarn(Settings):
    """The parameters of YaRN context extension, under their names in `config.json`."""

    factor: PositiveFloat
    original_max_position_embeddings: PositiveInt
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True


Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class Lora(Settings):
    """A LoRA adapter's rank, its alpha, and the projections that it adapts."""

    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    targets: tuple[Projection, ...] = Field(default=get_args(Projection), min_length=1)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class ModelConfig(Settings):
    """The architecture of a Qwen3, Qwen2 or Llama decoder, with an optional LoRA adapter."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    rms_norm_eps: PositiveFloat
    max_position_embeddings: PositiveInt
    tie_word_embeddings: bool
    rope_theta: PositiveFloat
    yarn: Yarn | None
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    lora: Lora | None = None
    # A PRM that scores steps with a small head writes no text, though it may store an output head.
    scalar_head: ScalarHeadKind | None = None
    has_unused_head: bool = False

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if self.head_dim % 2:
            raise ValueError("head_dim must be even")
        return self

    @property
    def context_length(self) -> int:
        """The longest sequence that the model supports, including any extension by YaRN."""
        stretched = (
            self.yarn.factor * self.yarn.original_max_position_embeddings if self.yarn else 0
        )
        return max(self.max_position_embeddings, int(stretched))

    def with_lora(self, lora: Lora | None) -> Self:
        return self.model_copy(update={"lora": lora})

    @classmethod
    def from_hf(cls, hf: dict[str, Any], origin: str = "config.json") -> Self:
        """Parse a Hugging Face config, refusing unsupported features. Errors name `origin`."""
        if feature := _unsupported_feature(hf):
            raise InputError(f"{origin}: {feature} is not supported.")
        kind, rope = hf["model_type"], _rope_parameters(hf)
        values = {name: hf[name] for name in _COPIED_FIELDS if hf.get(name) is not None}
        width, heads = values.get("hidden_size"), values.get("num_attention_heads")
        if kind != "qwen3" and isinstance(width, int) and isinstance(heads, int) and heads:
            values.setdefault("head_dim", width // heads)
        if "rope_theta" in rope:
            values["rope_theta"] = rope.pop("rope_theta")
        rope.pop("partial_rotary_factor", None)
        values |= {
            "yarn": rope if rope.pop("rope_type") == "yarn" else None,
            "qk_norm": kind == "qwen3",
            # A wrong bias flag is caught on loading, which refuses missing and unused tensors.
            "qkv_bias": kind == "qwen2" or bool(hf.get("attention_bias")),
            "output_bias": kind != "qwen2" and bool(hf.get("attention_bias")),
            "mlp_bias": kind == "llama" and bool(hf.get("mlp_bias")),
            "scalar_head": _scalar_head(hf),
        }
        return cls.parse(values, origin)


def hf_config_for_export(hf: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Return the config `hf` with RoPE and dtype under the keys of both transformers 4 and 5."""
    rope = _rope_parameters(hf)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return hf | {
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": scaling if rope["rope_type"] != "default" else None,
        "dtype": dtype,
        "torch_dtype": dtype,
    }


def _rope_parameters(hf: dict[str, Any]) -> dict[str, Any]:
    """Collect the RoPE settings into one dict, whichever version of transformers wrote them."""
    # As in transformers, `rope_scaling` overrides `rope_parameters`. Qwen's instructions for YaRN
    # tell users to add it by hand.
    given = {
        "rope_theta": hf.get("rope_theta"),
        "partial_rotary_factor": hf.get("partial_rotary_factor"),
        **(hf.get("rope_parameters") or {}),
    }
    scaling = hf.get("rope_scaling") or {}
    if scaling:
        given = {key: given[key] for key in ("rope_theta", "partial_rotary_factor")} | scaling
    rope = {key: value for key, value in given.items() if value is not None}
    old_spelling = rope.pop("type", "default")
    rope.setdefault("rope_type", old_spelling)
    return rope


def _scalar_head(hf: dict[str, Any]) -> ScalarHeadKind | None:
    """Return the kind of scalar PRM that a config's `architectures` names, if any."""
    endings: dict[str, ScalarHeadKind] = {
        "ForProcessRewardModel": "qwen-prm",
        "ForPrmModel": "skywork-prm",
        "ForTokenClassification": "token-classifier",
    }
    names = hf.get("architectures") or ()
    return next((endings[end] for end in endings for name in names if name.endswith(end)), None)


def _unsupported_feature(hf: dict[str, Any]) -> str | None:
    kind = hf.get("model_type")
    if "moe" in str(kind) or hf.get("num_experts") or hf.get("num_local_experts"):
        return f"a mixture-of-experts (MoE) model ({kind})"
    if kind not in ("qwen3", "qwen2", "llama"):
        return f"model_type {kind!r} (only qwen3, qwen2 and llama are)"
    labels = len(hf["id2label"]) if hf.get("id2label") else hf.get("num_labels", 2)
    if _scalar_head(hf) == "token-classifier" and labels != 2:
        return f"a token classifier with {labels} labels (a PRM has 2)"
    if hf.get("quantization_config"):
        return "a quantised model (quantization_config)"
    if hf.get("use_sliding_window") or set(hf.get("layer_types") or ()) - {"full_attention"}:
        return "sliding window attention (use_sliding_window, layer_types)"
    rope = _rope_parameters(hf)
    if rope["rope_type"] not in ("default", "yarn"):
        return f"the RoPE type {rope['rope_type']!r}"
    if rope.get("partial_rotary_factor", 1) != 1:
        return "partial RoPE (partial_rotary_factor)"
    if hf.get("rope_interleaved"):
        return "interleaved RoPE (rope_interleaved)"
    if hf.get("hidden_act") != "silu":
        return f"hidden_act {hf.get('hidden_act')!r}"
    if hf.get("attention_dropout"):
        return "attention_dropout above 0"
    return None
