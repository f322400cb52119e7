"""A typed model of ``config.json``, with the same field names for every architecture."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import PrivateAttr

from validate_model.schema.fields import (
    Flag,
    Integer,
    Integers,
    Number,
    Numbers,
    OpenModel,
    Size,
    Text,
    Texts,
    expects,
)
from validate_model.schema.problems import KeyPath, dotted
from validate_model.schema.quantization import MlxQuantization, Quantization
from validate_model.schema.rope import BaseRope, DefaultRope, RopeParameters

SUB_CONFIGS = ("text_config", "vision_config", "audio_config", "thinker_config")


class ModelConfig(OpenModel):
    """A model's settings under transformers 5's names. Unknown keys are kept."""

    model_type: Text = None
    architectures: Annotated[list[str] | str | None, expects("a list of class names")] = None
    dtype: Annotated[str | dict[str, str | None] | None, expects("the name of a dtype")] = None

    vocab_size: Size = None
    hidden_size: Size = None
    intermediate_size: Size = None
    num_hidden_layers: Size = None
    num_attention_heads: Size = None
    num_key_value_heads: Size = None
    head_dim: Size = None
    max_position_embeddings: Numbers = None
    original_max_position_embeddings: Integer = None
    tie_word_embeddings: Flag = None
    attention_bias: Flag = None
    mlp_bias: Flag = None
    hidden_act: Annotated[str | list[str] | None, expects("the name of an activation")] = None
    rms_norm_eps: Number = None
    layer_norm_eps: Number = None
    layer_types: Texts = None
    sliding_window: Size = None
    attn_logit_softcapping: Number = None
    final_logit_softcapping: Number = None

    bos_token_id: Integers = None
    eos_token_id: Integers = None
    pad_token_id: Integers = None

    rope_parameters: RopeParameters | None = None

    num_experts: Size = None
    num_experts_per_tok: Size = None
    moe_intermediate_size: Size = None
    n_shared_experts: Integer = None

    q_lora_rank: Integer = None
    kv_lora_rank: Integer = None
    qk_rope_head_dim: Integer = None
    qk_nope_head_dim: Integer = None
    v_head_dim: Integer = None

    state_size: Integer = None
    conv_kernel: Size = None
    time_step_limit: Numbers = None

    quantization: MlxQuantization | None = None
    quantization_config: Quantization | None = None

    text_config: ModelConfig | None = None
    vision_config: ModelConfig | None = None
    audio_config: ModelConfig | None = None
    thinker_config: ModelConfig | None = None

    _sources: dict[KeyPath, KeyPath] = PrivateAttr(default_factory=dict)
    _location: KeyPath = PrivateAttr(default=())

    def __eq__(self, other: object) -> bool:
        """Compare two configs by their meaning, wherever in the file each value stood."""
        return isinstance(other, ModelConfig) and self.model_dump() == other.model_dump()

    def source_of(self, name: str) -> str:
        """Name the key that a value had in the file: ``hidden_size`` may have been ``n_embd``."""
        return dotted(self._path_of(*name.split(".")))

    @property
    def text(self) -> ModelConfig:
        """The config of the language model: this one, unless it is nested."""
        nested = self.text_config or self.thinker_config
        return nested.text if nested else self

    @property
    def rope_theta(self) -> Any:
        """The rotary base, where all layers share one."""
        rope = self.rope_parameters
        return rope.rope_theta if isinstance(rope, BaseRope) else None

    @property
    def rope_scaling(self) -> BaseRope | None:
        """The rope settings, where all layers share them and they are not the plain kind."""
        rope = self.rope_parameters
        return rope if isinstance(rope, BaseRope) and not isinstance(rope, DefaultRope) else None

    def _path_of(self, *path: str) -> KeyPath:
        return source_path(self._sources, self._location + path)

    def _ropes(self) -> Iterator[tuple[KeyPath, BaseRope]]:
        rope = self.rope_parameters
        if isinstance(rope, dict):
            yield from ((("rope_parameters", k), v) for k, v in rope.items() if v is not None)
        elif rope is not None:
            yield ("rope_parameters",), rope

    def _remember(self, sources: dict[KeyPath, KeyPath], location: KeyPath = ()) -> None:
        """Record, here and in each sub-config, where each key stood in the original file."""
        self._sources, self._location = sources, location
        for name in SUB_CONFIGS:
            if (nested := getattr(self, name)) is not None:
                nested._remember(sources, (*location, name))


def source_path(sources: dict[KeyPath, KeyPath], path: KeyPath) -> KeyPath:
    """Map a key path of the normalised config back to its path in the file."""
    for length in range(len(path), 0, -1):
        if path[:length] in sources:
            return sources[path[:length]] + path[length:]
    return path
