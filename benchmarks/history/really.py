"""Run by a release's own interpreter: ``really.py RUNTIME FOLDER...`` prints JSON lines."""

import contextlib
import importlib
import json
import logging
import sys
import traceback
from pathlib import Path

import mlx.core as mx

TOKENS = [(37 * i + 11) % 250 + 4 for i in range(40)]


def _in_mlx_lm(folder):
    from mlx_lm import utils
    from mlx_lm.models.cache import make_prompt_cache

    if folder.name.startswith("stop-"):
        return {"stops": 2 in utils.load(str(folder))[1].eos_token_ids}
    model = utils.load_model(folder, lazy=True)[0]
    cache = make_prompt_cache(model)
    rows = [model(mx.array([ids]), cache=cache)[0, -1] for ids in (TOKENS[:-1], TOKENS[-1:])]
    return {"logits": mx.stack(rows).tolist()}


def _in_mlx_vlm(folder):
    from mlx_vlm import utils

    if folder.name.startswith("stop-"):
        model, processor = utils.load(str(folder))
        stops = processor.tokenizer.stopping_criteria
        stops.reset(model.config.eos_token_id)  # as `generate` does
        return {"stops": stops(2)}
    model, generation = (
        utils.load_model(folder, lazy=True),
        importlib.import_module("mlx_vlm.generate"),
    )
    options = {"max_tokens": 2, "sampler": lambda _: mx.array(TOKENS[-1:])}
    steps = generation.generate_step(mx.array([TOKENS[:-1]]), model, None, None, **options)
    return {"logits": [logprobs.tolist() for _, logprobs in steps]}


if __name__ == "__main__":
    mx.disable_compile()
    logging.disable()
    run = _in_mlx_lm if sys.argv[1] == "mlx-lm" else _in_mlx_vlm
    for name in sys.argv[2:]:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                result = run(Path(name))
        except BaseException as error:  # a module may exit as it is imported
            result = {"error": "".join(traceback.format_exception_only(error))[:400]}
        print(json.dumps(result), flush=True)
