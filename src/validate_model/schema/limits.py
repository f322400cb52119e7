"""Size and time limits for untrusted input, each above what any real repo needs."""

CONFIG_BYTES = 16 * 2**20
SMALL_FILE_BYTES = 128 * 2**20
CARD_BYTES = 2**20
HEADER_BYTES = 100_000_000  # the safetensors format's own limit
JSON_DEPTH = 64
JSON_VALUES = 5_000_000
JSON_OBJECTS = 1_000_000
FILES = 200_000
LAYERS = 4096
EXPERTS = 65_536
DIMENSION = 2**31 - 1  # MLX holds each dimension in an int32

STARTUP_SECONDS = 120.0
TRIAL_SECONDS = 25.0
TEMPLATE_SECONDS = 10.0
TWIN_SECONDS = 90.0
LAYER_SECONDS = 600.0
SEARCH_SECONDS = 15.0
TRIAL_MEMORY_BYTES = 4 * 2**30
