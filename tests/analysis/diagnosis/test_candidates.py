"""The edit that restores a config is among the guesses that the mismatched shapes lead to."""

from hypothesis import assume, given
from hypothesis import strategies as st

from fixtures.sparse import llama_shapes
from validate_model.analysis.diagnosis.candidates import candidates
from validate_model.worker.protocol import Job, LazyLoad, Mismatch, Tensor

TRUE = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 1000}
TRUE |= {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2}


def guesses(config, stored):
    wanted = llama_shapes(config)
    mismatches = [Mismatch(n, "missing", tuple(s)) for n, s in wanted.items() if n not in stored]
    for name, shape in stored.items():
        if name not in wanted:
            mismatches.append(Mismatch(name, "unexpected", found=tuple(shape)))
        elif shape != wanted[name]:
            mismatches.append(Mismatch(name, "shape", tuple(wanted[name]), tuple(shape)))
    tensors = {name: Tensor("BF16", tuple(shape)) for name, shape in stored.items()}
    load = LazyLoad(mismatches=tuple(mismatches), settings=config)
    return list(candidates(Job("", "mlx_lm", config, tensors), load, None))


@given(st.sampled_from(sorted(TRUE.keys() - {"num_attention_heads"})), st.integers(1, 12))
def test_the_true_size_is_guessed(key, eighths):
    wrong = max(TRUE[key] * eighths // 4, 1)
    assume(wrong != TRUE[key])
    edits = [guess.changes for guess in guesses(TRUE | {key: wrong}, llama_shapes(TRUE))]
    assert {(key,): TRUE[key]} in edits


@given(st.sampled_from(["module.", "_orig_mod.", "base_model.model.", "language_model."]))
def test_a_stray_prefix_is_guessed(prefix):
    stored = {prefix + name: shape for name, shape in llama_shapes(TRUE).items()}
    assert any(guess.recipes.keys() == llama_shapes(TRUE).keys() for guess in guesses(TRUE, stored))
