"""Run by a release's own interpreter: what it really does with each folder, as JSON lines."""

import contextlib
import json
import sys

import mlx.core as mx
import mlx_lm
from mlx_lm.models.cache import make_prompt_cache

TOKENS = [(37 * i + 11) % 256 + 4 for i in range(24)]


def known_tokens(_, logits):
    """Random weights also choose the embedding's padding, which a trained model never does."""
    return mx.where(mx.arange(logits.shape[-1]) < 260, logits, -mx.inf)


def outcome(folder):
    model, tokenizer = mlx_lm.load(folder, {"trust_remote_code": False})
    model.set_dtype(mx.float32)  # the CPU has no 16-bit kernel for experts
    prompts = ["Hi there"]
    if tokenizer.chat_template is not None:
        messages = [{"role": "user", "content": prompts[0]}]
        prompts.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
    for prompt in prompts:
        mlx_lm.generate(model, tokenizer, prompt, max_tokens=2, logits_processors=[known_tokens])
    logits = model(mx.array([TOKENS]), cache=make_prompt_cache(model))[0, -1].tolist()
    return {"logits": logits, "stops": 2 in tokenizer.eos_token_ids}


if __name__ == "__main__":
    mx.disable_compile()
    for folder in sys.argv[1:]:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                result = outcome(folder)
        except BaseException as error:  # a panic in the tokenizers library is no Exception
            result = {"error": f"{type(error).__name__}: {error}"[:200]}
        print(json.dumps(result), flush=True)
