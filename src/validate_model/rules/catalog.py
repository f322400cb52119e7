"""Every rule. Names are part of the public contract: add to them, and never rename one."""

from validate_model.rules.rule import RULES as RULES
from validate_model.rules.rule import Rule

# The config
CONFIG_MISSING = Rule(
    "config-missing",
    "error",
    "crash",
    "The repo has no `config.json` at its top level.",
    "Add the model's `config.json`, or name the subfolder that holds it.",
)
JSON_INVALID = Rule(
    "json-invalid",
    "error",
    "crash",
    "A JSON file cannot be parsed.",
    "Mend the file at the place given, or download it again.",
)
JSON_DIALECT = Rule(
    "json-dialect",
    "error",
    "crash",
    "A JSON file has a byte order mark, another encoding, comments, trailing commas, Python "
    "literals or a bare `Infinity`. Its meaning is plain, so checking goes on, but some runtimes "
    "refuse it.",
    "Save the file as standard JSON in UTF-8.",
)
DUPLICATE_KEY = Rule(
    "duplicate-key",
    "warning",
    "wrong-output",
    "A key is given twice with different values, and parsers disagree on which counts.",
    "Keep the right value and delete the other.",
)
CONFIG_TYPE = Rule(
    "config-type",
    "error",
    "crash",
    "A config value has the wrong type, such as a number in quotes.",
    "Write the value with the type given.",
)
CONFIG_VALUE = Rule(
    "config-value",
    "error",
    "crash",
    "Config values contradict each other, or one is impossible.",
    "Copy the values from the config that the model was trained with.",
)
CONFIG_LIMIT = Rule(
    "config-limit",
    "error",
    "crash",
    "A size in the config is beyond any real model, so no model is built from it.",
    "Set it to the size that the weights have.",
)
MODEL_TYPE_MISSING = Rule(
    "model-type-missing",
    "error",
    "crash",
    "The config has no `model_type`, by which the MLX runtimes choose the model's class.",
    "Add `model_type`, as in the config of the model that this one was made from.",
)
MODEL_TYPE_MISMATCH = Rule(
    "model-type-mismatch",
    "error",
    "crash",
    "`model_type` is misspelt, or names another architecture than `architectures` does.",
    "Set `model_type` to that of the model that this one was made from.",
)
DECLARED_DTYPE = Rule(
    "declared-dtype",
    "info",
    "none",
    "The config declares another dtype than the weights have. MLX goes by the weights.",
    "Nothing is needed; correct `dtype` if other tools rely on it.",
)

# Files
WEIGHTS_MISSING = Rule(
    "weights-missing",
    "error",
    "crash",
    "There is no weight file that the runtime would open: none at all, or only other formats or "
    "names.",
    "Add the weights as `model.safetensors` or `model-00001-of-0000N.safetensors`.",
)
SHARD_MISSING = Rule(
    "shard-missing",
    "error",
    "crash",
    "One of the weight shards is not in the repo.",
    "Upload or download the missing shard again.",
)
LFS_POINTER = Rule(
    "lfs-pointer",
    "error",
    "crash",
    "A file is a Git LFS pointer, a few lines of text in place of the content.",
    "Run `git lfs install && git lfs pull`, or fetch the repo with `hf download`.",
)
FILE_TRUNCATED = Rule(
    "file-truncated",
    "error",
    "crash",
    "A weight file is empty, or shorter than its header says.",
    "Download or write the file again.",
)
FILE_UNREADABLE = Rule(
    "file-unreadable",
    "error",
    "crash",
    "A file is a dangling or looping symlink, a FIFO, a folder, or far too large.",
    "Replace it with the real file.",
)
HEADER_CORRUPT = Rule(
    "header-corrupt",
    "error",
    "crash",
    "A `.safetensors` file does not start with a valid header.",
    "Download or write the file again.",
)
HEADER_IRREGULAR = Rule(
    "header-irregular",
    "warning",
    "none",
    "A `.safetensors` file has gaps, overlaps, trailing bytes or a repeated name. MLX reads it, "
    "but the format forbids it and the safetensors library refuses it.",
    "Write the file again with `mx.save_safetensors` or the safetensors library.",
)
DTYPE_UNSUPPORTED = Rule(
    "dtype-unsupported",
    "error",
    "crash",
    "MLX refuses a whole file for one tensor of a dtype that it lacks.",
    "Cast the tensor to float32 or bfloat16, and save the file again.",
)
INDEX_STALE = Rule(
    "index-stale",
    "warning",
    "none",
    "`model.safetensors.index.json` does not describe the weight files. That is harmless where "
    "the index is ignored, as in mlx-lm, and fatal where it is trusted.",
    "Rebuild the index with `--fix`.",
)
INDEX_UNSAFE = Rule(
    "index-unsafe",
    "error",
    "none",
    "The index names a path outside the repo. That path is not opened.",
    "Rebuild the index with `--fix`.",
)
LEFTOVER_WEIGHTS = Rule(
    "leftover-weights",
    "error",
    "wrong-output",
    "Several weight files hold the same tensors. All are opened, and the order of the directory "
    "decides which copy is used.",
    "Delete the files left from the earlier save.",
)

# Weights against the model
UNSUPPORTED_ARCHITECTURE = Rule(
    "unsupported-architecture",
    "error",
    "crash",
    "The runtime has no model for this architecture.",
    "Upgrade the runtime, or try mlx-lm or mlx-vlm, which have the most architectures.",
)
REPO_CODE = Rule(
    "repo-code",
    "error",
    "crash",
    "Loading needs Python code from the repo, which neither the runtime nor this tool runs "
    "unless asked.",
    "Read the code; if you trust it, pass `--trust-remote-code` here and to the runtime.",
)
CONFIG_KEY_MISSING = Rule(
    "config-key-missing",
    "error",
    "crash",
    "The runtime requires a key that the config lacks, or reads it from another place. "
    "transformers often has a default for it.",
    "Add the key where the runtime reads it.",
)
CONFIG_KEY_REFUSED = Rule(
    "config-key-refused",
    "error",
    "crash",
    "The runtime fails on a config value, while building the model or at the first token.",
    "Change the value to one that the runtime accepts.",
)
SHAPE_MISMATCH = Rule(
    "shape-mismatch",
    "error",
    "crash",
    "A size or count in the config does not fit the weights.",
    "Set the key to the value that the weights fit.",
)
FLAG_MISMATCH = Rule(
    "flag-mismatch",
    "error",
    "crash",
    "A switch in the config, such as a bias flag, does not fit the tensors that the weights have.",
    "Set the key to the value that the weights fit.",
)
TENSOR_PREFIX = Rule(
    "tensor-prefix",
    "error",
    "crash",
    "Tensor names carry, or lack, a prefix: one added by a wrapper or by `torch.compile`, say.",
    "Rename the tensors, or save the unwrapped model.",
)
TENSOR_MISSING = Rule(
    "tensor-missing",
    "error",
    "crash",
    "The model has parameters that no weight file holds.",
    "Save or convert the model again from a complete checkpoint.",
)
TENSOR_UNEXPECTED = Rule(
    "tensor-unexpected",
    "error",
    "crash",
    "The weights hold tensors that the model has no place for.",
    "Remove the tensors, or correct the config that should declare them.",
)
TENSOR_LAYOUT = Rule(
    "tensor-layout",
    "error",
    "crash",
    "Tensors are transposed, or fused or split another way than the runtime expects.",
    "Convert the model again from the original checkpoint, once.",
)
TENSOR_DTYPE = Rule(
    "tensor-dtype",
    "error",
    "wrong-output",
    "A tensor holds integers where the model needs floats. The loader checks no dtypes.",
    "Dequantize or cast the tensor, and save it again.",
)
LORA_UNMERGED = Rule(
    "lora-unmerged",
    "error",
    "crash",
    "The weights still hold LoRA tensors.",
    "Merge the adapter (`merge_and_unload()` in PEFT, or `mlx_lm.fuse`), and save again.",
)
QUANTIZATION_MISMATCH = Rule(
    "quantization-mismatch",
    "error",
    "crash",
    "The MLX `quantization` block and the packed tensors disagree, or MLX refuses the settings.",
    "Convert the model again with `mlx_lm.convert -q`.",
)
QUANTIZATION_STALE = Rule(
    "quantization-stale",
    "warning",
    "none",
    "The quantization block does not describe the weights. mlx-lm infers the settings from "
    "shapes and loads the model; runtimes that trust the block do not.",
    "Correct or remove the block.",
)
QUANTIZATION_FOREIGN = Rule(
    "quantization-foreign",
    "error",
    "crash",
    "The weights are quantized in a format that the runtime cannot read.",
    "Start from the unquantized model, and run `mlx_lm.convert -q` on it.",
)
RUNTIME_FAILURE = Rule(
    "runtime-failure",
    "error",
    "crash",
    "The runtime raises an error that no single key or tensor was found to explain.",
    "Compare the config with that of a working model of this architecture.",
)

# Silent misreads
ROPE_MISREAD = Rule(
    "rope-misread",
    "error",
    "wrong-output",
    "The built model rotates positions otherwise than the config means: the base or scaling is "
    "lost, ignored or applied differently.",
    "Write the settings where the runtime reads them, as `--fix` does where that is certain. If "
    "it reads them nowhere, use transformers.",
)
KEY_IGNORED = Rule(
    "key-ignored",
    "error",
    "wrong-output",
    "A key changes the maths in transformers, but has no effect on the built model.",
    "No edit to the repo mends this; transformers reads the key.",
)
DEFAULT_DIFFERS = Rule(
    "default-differs",
    "error",
    "wrong-output",
    "A key is absent, and the runtime's default for it is not that of transformers.",
    "Write the key out with transformers' value.",
)
TENSOR_DISCARDED = Rule(
    "tensor-discarded",
    "warning",
    "wrong-output",
    "The runtime drops the trained biases by which the model chooses its experts.",
    "No edit to the repo mends this; transformers reads them.",
)
HEAD_DISCARDED = Rule(
    "head-discarded",
    "error",
    "wrong-output",
    "The config ties the embeddings, but the weights hold a different, trained `lm_head`, which "
    "is dropped.",
    "Set `tie_word_embeddings` to false.",
)
CONVERTED_TWICE = Rule(
    "converted-twice",
    "error",
    "wrong-output",
    "Tensors that the model does not use make the runtime's `sanitize` convert weights that are "
    "already converted.",
    "Remove the leftover tensors.",
)

# Numerics
WEIGHTS_NON_FINITE = Rule(
    "weights-non-finite",
    "error",
    "wrong-output",
    "A tensor holds NaN or infinity.",
    "Restore the tensor from the original checkpoint; if a cast to float16 overflowed, use "
    "bfloat16.",
)
WEIGHTS_ZERO = Rule(
    "weights-zero",
    "error",
    "wrong-output",
    "A matrix is all zeros, or a file of full size ends in zeros, as after an interrupted "
    "download.",
    "Download or write the file again, and compare its checksum.",
)
ACTIVATIONS_NON_FINITE = Rule(
    "activations-non-finite",
    "error",
    "wrong-output",
    "The forward pass reaches NaN or infinity.",
    "In float16, convert the original again with `--dtype bfloat16`; else inspect that layer's "
    "weights.",
)
FLOAT16_RANGE = Rule(
    "float16-range",
    "warning",
    "wrong-output",
    "Activations of a float16 model come near 65,504, its limit, so other prompts may overflow.",
    "Convert the original again with `--dtype bfloat16`.",
)
DTYPE_PROMOTION = Rule(
    "dtype-promotion",
    "warning",
    "none",
    "A few tensors of another float type make MLX compute in float32, which is slower and "
    "doubles the cache.",
    "Cast those tensors to the dtype of the rest.",
)
LOGITS_CONSTANT = Rule(
    "logits-constant",
    "error",
    "wrong-output",
    "The logits do not depend on the input, so one token repeats: often `!!!!`.",
    "Restore the final norm, the embedding and `lm_head` from the original checkpoint.",
)
LOSS_NEAR_CHANCE = Rule(
    "loss-near-chance",
    "warning",
    "wrong-output",
    "The model predicts a plain English sentence hardly better than chance. Wrong head counts, "
    "norms shifted twice, a foreign tokenizer and too few bits all keep every shape.",
    "Check the head counts, the norms and the tokenizer against the original; `--against` "
    "compares the two.",
)
MEMORY_LIMIT = Rule(
    "memory-limit",
    "error",
    "crash",
    "Weights and cache need more than `--max-memory`.",
    "Quantize further, shorten the context, or use a machine with more memory.",
)

# Tokenizer, chat and generation
TOKENIZER_BROKEN = Rule(
    "tokenizer-broken",
    "error",
    "crash",
    "The tokenizer is missing, fails to load, or loads with no vocabulary.",
    "Copy `tokenizer.json` and `tokenizer_config.json` from the original model.",
)
TOKENIZER_ROUND_TRIP = Rule(
    "tokenizer-round-trip",
    "error",
    "wrong-output",
    "Text changes on its way through the tokenizer and back.",
    "Copy `tokenizer.json` and `tokenizer_config.json` from the original model.",
)
TOKEN_ID_RANGE = Rule(
    "token-id-range",
    "error",
    "wrong-output",
    "The tokenizer has ids past the embedding's rows. MLX raises nothing, and reads other memory.",
    "Use the model's own tokenizer, or resize the embedding.",
)
SPECIAL_TOKEN = Rule(
    "special-token",
    "warning",
    "wrong-output",
    "A BOS, EOS or pad id is out of range, or differs between the files.",
    "Make the ids agree with the tokenizer.",
)
BOS_TOKEN = Rule(
    "bos-token",
    "warning",
    "wrong-output",
    "The BOS token is lost, or given twice.",
    "Add BOS in one place only.",
)
TEMPLATE_BROKEN = Rule(
    "template-broken",
    "error",
    "crash",
    "The chat template fails to render, never ends, or holds a byte order mark.",
    "Mend the template, or copy it from the original model.",
)
TEMPLATE_DROPS_TEXT = Rule(
    "template-drops-text",
    "error",
    "wrong-output",
    "The rendered prompt does not contain the user's message.",
    "Make the template write `message['content']`.",
)
TEMPLATE_TOKEN = Rule(
    "template-token",
    "error",
    "wrong-output",
    "The chat template misspells a special token, so the model sees plain text there.",
    "Correct the spelling in the template.",
)
TEMPLATE_MISSING = Rule(
    "template-missing",
    "warning",
    "wrong-output",
    "A model named as tuned for chat has no chat template that the runtime reads.",
    "Add the template as `chat_template.jinja`.",
)
STOP_TOKEN = Rule(
    "stop-token",
    "error",
    "wrong-output",
    "The token that ends a turn is not among the stop ids, so generation runs on.",
    "Add its id to `eos_token_id` in `generation_config.json`.",
)
GENERATION_SETTING = Rule(
    "generation-setting",
    "error",
    "crash",
    "A setting in `generation_config.json` crashes mlx-lm's sampler, or masks every token.",
    "Correct or remove the setting.",
)

# Adapters and conversions
ADAPTER_LAYOUT = Rule(
    "adapter-layout",
    "error",
    "crash",
    "The adapter's files or settings are not in the layout that the runtime loads.",
    "Fuse the adapter with the library that trained it, and convert the result.",
)
ADAPTER_MISMATCH = Rule(
    "adapter-mismatch",
    "error",
    "crash",
    "The adapter's tensors do not fit the base model, or its stated rank.",
    "Use the base model that the adapter was trained on (`--base`).",
)
ADAPTER_UNUSED = Rule(
    "adapter-unused",
    "error",
    "wrong-output",
    "Part of the adapter matches no module, or has no weights, and so does nothing.",
    "Correct the keys to name modules of the base model.",
)
ADAPTER_LOST = Rule(
    "adapter-lost",
    "error",
    "wrong-output",
    "The fused model has lost what the adapter learnt, as when a 4-bit fuse rounds it away.",
    "Fuse with `--dequantize`, or load the adapter beside the base.",
)
CONVERSION_DIVERGES = Rule(
    "conversion-diverges",
    "error",
    "wrong-output",
    "The model's predictions are far from those of its source.",
    "Convert again with more bits, and check the other findings.",
)
CONVERSION_DRIFT = Rule(
    "conversion-drift",
    "warning",
    "wrong-output",
    "Rope settings, tokenizer, chat template or stop ids differ from the source's.",
    "Copy them from the source.",
)

# Vision
PROCESSOR_BROKEN = Rule(
    "processor-broken",
    "error",
    "crash",
    "The image processor is missing, or fails to load.",
    "Copy `preprocessor_config.json` and `processor_config.json` from the original model.",
)
TOWER_MISSING = Rule(
    "tower-missing",
    "error",
    "crash",
    "The config promises a vision tower that the weights lack.",
    "Convert the original with `mlx_vlm.convert`, or remove `vision_config` for a text-only model.",
)
IMAGE_TOKENS = Rule(
    "image-tokens",
    "error",
    "crash",
    "The prompt's image tokens and the tower's features differ in id or count.",
    "Make the config and the processor agree, as in the original model.",
)
IMAGE_IGNORED = Rule(
    "image-ignored",
    "error",
    "wrong-output",
    "Two different images give the same logits.",
    "Check the image token id, the projector and the cross-attention gates.",
)

# Predicted runtimes
KNOWN_ISSUE = Rule(
    "known-issue",
    "error",
    "crash",
    "This version of the runtime has a published fault that this model meets.",
    "Upgrade the runtime.",
)
RUNTIME_USAGE = Rule(
    "runtime-usage",
    "info",
    "none",
    "The runtime needs to be called in a way that its own examples do not show.",
    "Call it as shown.",
)

# Publishing
SECRET = Rule(
    "secret",
    "error",
    "none",
    "An upload would publish a secret. The secret itself is never printed.",
    "Move the file out of the folder; revoke the secret if it was ever uploaded.",
)
UPLOAD_OMITS = Rule(
    "upload-omits",
    "error",
    "crash",
    "The folder's `.gitignore` keeps a file that the runtime reads out of the upload.",
    "Take the pattern that matches it out of `.gitignore`.",
)
UPLOAD_CLUTTER = Rule(
    "upload-clutter",
    "warning",
    "none",
    "An upload would include optimizer states, checkpoints, pickles or leftover shards.",
    "Move them out of the folder.",
)
MODEL_CARD = Rule(
    "model-card",
    "warning",
    "none",
    "The model card is missing, or lacks metadata by which people find and may use the model.",
    "Add the field to the YAML block at the top of `README.md`.",
)
