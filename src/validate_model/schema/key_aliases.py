"""The table of the alternative names that config keys have in different architectures."""

from typing import NamedTuple


class Aliases(NamedTuple):
    """The other names of a setting, beside transformers 5's."""

    # Names that always mean this setting, so a parsed config holds their value under the usual
    # name.
    exact: tuple[str, ...] = ()
    # Names under which a runtime may read this setting, though transformers treats them as other
    # keys.
    in_runtimes: tuple[str, ...] = ()
    # Names that mean this setting in towers and speech models, but may mean something else in a
    # language model.
    in_towers: tuple[str, ...] = ()


ALIASES = {
    "dtype": Aliases(("torch_dtype",)),
    "vocab_size": Aliases(in_towers=("num_vocab",)),
    "hidden_size": Aliases(
        ("n_embd", "d_model", "n_embed", "model_dim"), ("block_dim",), ("embed_dim", "dim")
    ),
    "intermediate_size": Aliases(
        ("n_inner", "ffn_dim", "d_ff", "ffn_hidden_size"), ("block_ff_dim",)
    ),
    "num_hidden_layers": Aliases(
        ("n_layer", "n_layers", "num_layers", "num_transformer_layers"),
        in_towers=(
            *("depth", "encoder_layers", "decoder_layers"),
            *("encoder_num_hidden_layers", "decoder_num_hidden_layers"),
        ),
    ),
    "num_attention_heads": Aliases(
        ("n_head", "n_heads"),
        in_towers=(
            *("attention_heads", "num_heads"),
            *("encoder_num_attention_heads", "encoder_attention_heads"),
        ),
    ),
    "num_key_value_heads": Aliases(("n_kv_heads", "num_kv_heads", "n_head_kv")),
    "max_position_embeddings": Aliases(("n_positions", "max_seq_len"), ("n_ctx",)),
    "hidden_act": Aliases(("hidden_activation", "activation_function")),
    "layer_norm_eps": Aliases(
        ("layer_norm_epsilon", "norm_epsilon"), ("rms_norm_eps", "norm_eps", "layernorm_epsilon")
    ),
    "num_experts": Aliases(("num_local_experts", "n_routed_experts", "moe_num_experts")),
    "num_experts_per_tok": Aliases(("num_experts_per_token", "moe_k", "moe_topk", "top_k_experts")),
    "n_shared_experts": Aliases(("num_shared_experts",)),
    "state_size": Aliases(("ssm_state_size", "mamba_d_state", "d_state")),
    "conv_kernel": Aliases(("mamba_d_conv", "d_conv")),
    "text_config": Aliases(("llm_config", "language_config")),
}
_USUAL_NAME_BY_ALIAS = {
    name: usual for usual, own in ALIASES.items() for name in (usual, *own.exact, *own.in_runtimes)
}
# transformers' switches for what a call returns. They are listed in full, since other keys that
# start with `output_` can change the model's output.
OUTPUT_SWITCHES = (
    r"^output_(attentions|hidden_states|router_logits|scores|logits|past|loading_info)$"
)


def synonyms_of(key: str) -> tuple[str, ...]:
    """All the names of a language model's setting, given any of them; none for an unknown one."""
    if (usual := _USUAL_NAME_BY_ALIAS.get(key)) is None:
        return ()
    return (usual, *ALIASES[usual].exact, *ALIASES[usual].in_runtimes)


def names_in_any_section(usual: str) -> tuple[str, ...]:
    """The names under which a config states a size, for its language model or for a tower."""
    return (usual, *ALIASES[usual].exact, *ALIASES[usual].in_towers)
