"""The schema of a runtime's profile. Rules read these fields, and never name a runtime."""

from collections.abc import Iterable
from typing import Any, Literal

from packaging.version import Version
from pydantic import BaseModel, ConfigDict

from validate_model.schema.problems import Dialect
from validate_model.schema.results import Effect, Severity
from validate_model.schema.snapshot import matches_any

RopeOutcome = Literal["ignored", "error", "abort"]


class ProfileData(BaseModel):
    """A part of a profile, in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Files(ProfileData):
    """Which weight files a runtime opens.

    Every file that matches one of the globs in ``weights`` is opened.
    """

    weights: tuple[str, ...]
    # Globs that are tried in order before ``weights``. The first that matches any file is the only
    # one used.
    first: tuple[str, ...] = ()
    never: tuple[str, ...] = ()
    # Globs of files that are opened, but whose tensors are used only if there is no other weight
    # file.
    spare: tuple[str, ...] = ()
    # How the runtime uses the safetensors index. `preferred` opens the files that the index names,
    # and globs only if none of them exists. `whole` globs if any of them is absent, and fails on an
    # index that it cannot read.
    index: Literal["ignored", "preferred", "whole", "trusted"] = "ignored"
    # The folder's own path is part of the glob, so brackets in it change what matches.
    globs_path: bool = False
    pickles: tuple[str, ...] = ()
    read_by_mlx: bool = True
    skips_unreadable: bool = True
    read_instead_of_config: tuple[str, ...] = ()

    def opened(self, names: Iterable[str]) -> list[str]:
        """Pick the files that the runtime's globs match."""
        found = sorted(
            n for n in names if matches_any(n, self.weights) and not matches_any(n, self.never)
        )
        for pattern in self.first:
            if preferred := [name for name in found if matches_any(name, (pattern,))]:
                return preferred
        return [name for name in found if not matches_any(name, self.spare)] or found


class Versioned(ProfileData):
    """A fact that holds from the version ``since`` up to, but not in, ``before``."""

    since: str | None = None
    before: str | None = None

    def holds_for(self, version: str) -> bool:
        """Whether a version is in the range."""
        too_new = self.before is not None and Version(version) >= Version(self.before)
        return Version(self.since or "0") <= Version(version) and not too_new


class Issue(Versioned):
    """A published fault. It is reported when the version is in range and every condition holds.

    Three conditions are patterns for a whole text: ``where``, for the JSON of config values by
    their paths; ``file``, for any file's name; ``tensor``, for any ``name DTYPE 64x128``.
    """

    messages: tuple[str, ...] = ()
    cause: str
    fix: str
    source: str
    reported: bool = True
    rule: str = "known-issue"
    severity: Severity = "error"
    effect: Effect = "crash"
    subject: str | None = None
    architectures: tuple[str, ...] = ()
    except_architectures: tuple[str, ...] = ()
    where: dict[str, str] = {}
    file: str | None = None
    tensor: str | None = None
    quant_method: str | None = None
    dialects: tuple[Dialect, ...] = ()
    # For a bug found by comparing with transformers: the config settings with which a tiny model
    # shows it.
    shown_by: dict[str, Any] | None = None


class Field(ProfileData):
    """One config key, as a typed runtime decodes it.

    ``type`` is alternatives joined by ``|``: a name, 'a string', [item], {item} or @Struct.
    """

    type: str
    required: bool = False
    nullable: bool = True
    default: Any = None
    aliases: tuple[str, ...] = ()


class Struct(ProfileData):
    """One config object, as a Swift or Rust runtime decodes it.

    ``includes`` are further structs that decode the same object. The ``otherwise`` structs do so
    only if the object has no ``text_config``.
    """

    fields: dict[str, Field]
    includes: tuple[str, ...] = ()
    otherwise: tuple[str, ...] = ()
    prefers: str | None = None
    complete: bool = True


class Tables(ProfileData):
    """The config structs of one release of a Swift or Rust runtime.

    ``architectures`` lists each architecture's structs in the order that they are tried, with ``*``
    for any architecture.
    """

    architectures: dict[str, tuple[str, ...]]
    processors: dict[str, str] = {}
    structs: dict[str, Struct]


class RopeSupport(Versioned):
    """Which kinds of rope scaling a runtime applies, for some architectures.

    ``key`` is the block that is read, if any; ``needs`` are its required keys, by kind.
    """

    architectures: tuple[str, ...]
    key: str | None = None
    spellings: tuple[str, ...] = ("type", "rope_type")
    applied: tuple[str, ...] = ()
    otherwise: RopeOutcome = "ignored"
    untyped: RopeOutcome = "ignored"
    exceptions: dict[str, RopeOutcome] = {}
    needs: dict[str, tuple[str, ...]] = {}


class Quantization(ProfileData):
    """The quantizations that a predicted runtime (one that is modelled, not run) can load.

    ``block`` is the config key from which MLX's own formats are read, if they are at all.
    """

    block: str | None = None
    modes: tuple[str, ...] = ()
    bits: tuple[int, ...] = ()
    # Empty if the runtime takes the same group sizes as MLX, which the executed run checks.
    group_sizes: tuple[int, ...] = ()
    per_layer: bool = False
    plain_layers: bool = False
    plain_head: tuple[str, ...] = ()
    not_known: tuple[str, ...] = ()
    # Quantization methods that fail when the model has an unquantized `lm_head` of its own.
    needs_tied_head: tuple[str, ...] = ()


class Tensors(ProfileData):
    """How a predicted runtime reacts to missing, unexpected or misshapen tensors.

    A runtime that has one fixed layout also lists the tensor names that it takes.
    """

    missing: Effect = "crash"
    unexpected: Effect = "crash"
    # The effect of a wrong or ignored size, by config key, where that effect is not a crash.
    sizes: dict[str, Effect] = {}
    dtype: Effect = "wrong-output"
    always_biased: tuple[str, ...] = ()
    keeps_head: tuple[str, ...] = ()
    only: str | None = None
    required: tuple[str, ...] = ()
    not_known: str | None = None


class Tokenizer(ProfileData):
    """What a predicted runtime needs of a tokenizer.

    ``files`` lists groups of file names; one file from each group must exist. ``components`` lists
    the types allowed in each part of ``tokenizer.json``. The tokenizer's decoder must include one
    of ``decoders``.

    ``components`` are the only types allowed in each part of ``tokenizer.json``, and ``decoders``
    those of which its decoder needs one.
    """

    files: tuple[tuple[str, ...], ...] = ()
    classes: tuple[str, ...] = ()
    components: dict[str, tuple[str, ...]] = {}
    decoders: tuple[str, ...] = ()
    renders_chat: bool = True
    # The release series of minijinja with which the runtime renders chat templates, if it uses
    # that.
    minijinja: str | None = None
    # Whether the runtime renders chat templates with swift-jinja, which keeps some whitespace that
    # Jinja2 strips.
    swift_jinja: bool = False
    looks_up_stop_ids: bool = False


class Processor(ProfileData):
    """Where a predicted runtime finds its image processor.

    The first of ``files`` that exists is read. ``classes`` overrides the processor class, by
    architecture. A model takes images only if its config struct is in ``library``.
    """

    files: tuple[str, ...]
    library: str
    classes: dict[str, str] = {}


class Prediction(ProfileData):
    """What is known of a runtime that is not run here, from reading its source."""

    dispatch: Literal["model_type", "architectures"]
    refuses_repeated_keys: bool = False
    whole_floats_are_integers: bool = False
    floats_have_32_bits: bool = False
    reads_config_with_transformers: bool = False
    computes_in_float16: bool = False
    assumes: dict[str, Any] = {}
    # Maps this runtime's own architecture names to the model types that the executed runtimes know.
    same_as: dict[str, str] = {}
    rope: tuple[RopeSupport, ...]
    quantization: Quantization = Quantization.model_construct()
    tensors: Tensors = Tensors.model_construct()
    tokenizer: Tokenizer = Tokenizer.model_construct()
    processor: Processor | None = None


class Execution(ProfileData):
    """What is known of a runtime that is run here. ``extra`` is the pip extra that installs it."""

    # The release at which the search for the oldest working release begins.
    oldest: str
    extra: str | None = None
    # For an app that is not run: the library whose loader is run in the app's place.
    distribution: str | None = None
    # The backend that takes over for a text model when its cache is quantized.
    with_kv_bits: str | None = None
    # The token from which `--kv-bits` applies: the default of mlx-lm 0.32.2 and of mlx-vlm 0.8.6.
    quantized_kv_start: int = 5000
    # With any of these options, the runtime's server handles one request at a time.
    unbatched_with: tuple[Literal["kv_bits", "draft_model"], ...] = ()
    # Globs of the weight files in sentence-transformers module folders, which the runtime opens
    # beside an encoder's own.
    module_weights: tuple[str, ...] = ()
    sees_images: bool = False
    # Tokenizer settings on which only this runtime's tokenizer loader fails.
    own_tokenizer_settings: tuple[str, ...] = ()


class AppSource(ProfileData):
    """The commit of an app's source that was read, and the loader ``release`` that it uses."""

    commit: str
    release: str
    note: str


class VersionChange(Versioned):
    """The file and tensor handling of the runtime versions that differ from its main profile."""

    files: Files
    tensors: Tensors


class Profile(ProfileData):
    """All that is known of one runtime."""

    name: str
    read_from: AppSource | None = None
    # How the runtime opens GGUF files; None if it does not.
    gguf: str | None = None
    json_accepts: tuple[Dialect, ...] = ()
    files: Files
    quant_methods: tuple[str, ...] = ()
    issues: tuple[Issue, ...] = ()
    execution: Execution | None = None
    prediction: Prediction | None = None
    changes: tuple[VersionChange, ...] = ()

    def at(self, version: str) -> "Profile":
        """The profile of one version of a predicted runtime."""
        change = next((c for c in reversed(self.changes) if c.holds_for(version)), None)
        if change is None or self.prediction is None:
            return self
        prediction = self.prediction.model_copy(update={"tensors": change.tensors})
        return self.model_copy(update={"files": change.files, "prediction": prediction})

    @property
    def basis(self) -> Literal["executed", "predicted"]:
        return "predicted" if self.prediction or self.read_from else "executed"

    @property
    def distribution(self) -> str:
        return (self.execution and self.execution.distribution) or self.name
