"""LM Studio's engine at commit 08f0c07: mlx-vlm's loader, with mlx-lm's tokenizer."""

from mlx_lm import tokenizer_utils
from mlx_vlm import utils

from ..compat import releases
from . import LoadedTokenizer, mlx_vlm

# The engine also uses each of these strings as a stop token, if it encodes to a single token.
_USUAL_STOPS = """<|eot_id|> <|im_end|> <|end|> <end_of_turn> <|endoftext|> <EOT> _<EOT>
    <\uff5cend\u2581of\u2581sentence\uff5c>"""
_OWN_STOPS = {"gpt_oss": "<|return|> <|call|>", "muse_glimmer": "<|eot|>"}


class Backend(mlx_vlm.Backend):
    """Loads a model as LM Studio's engine does."""

    def load_text(self) -> LoadedTokenizer:
        config, options = (
            utils.load_config(self.folder),
            {"trust_remote_code": self.job.trust_remote_code},
        )
        stated = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
        wrapper = tokenizer_utils.load(self.folder, options, eos_token_ids=stated)
        marks = _OWN_STOPS.get(config.get("model_type"), _USUAL_STOPS).split()
        encoded = (wrapper.encode(mark, add_special_tokens=False) for mark in marks)
        stops = {*wrapper.eos_token_ids, *(ids[0] for ids in encoded if len(ids) == 1)}
        with_processor = super().load_text()
        return LoadedTokenizer(
            releases.inner_tokenizer(wrapper),
            stops,
            lambda: wrapper.detokenizer,
            with_processor.render,
        )
