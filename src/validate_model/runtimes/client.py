"""One typed method for each thing that a worker can be asked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from validate_model.runtimes.process import Fetch, Process, Silent
from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck
from validate_model.schema.json_text import untagged
from validate_model.schema.options import Progress
from validate_model.worker.protocol import (
    AdapterFacts,
    Attempt,
    ChatFacts,
    Draw,
    EncoderFacts,
    EngineDifference,
    ForwardFacts,
    Habits,
    Job,
    Meaning,
    Refusal,
    Rounding,
    SamplingFault,
    Slip,
    Tensor,
    TokenizerFacts,
    Trace,
    UseName,
    UseOutcome,
)
from validate_model.worker.protocol.codec import decoder

T = TypeVar("T")
_decoder: Callable[[Any], Callable[[Any], Any]] = decoder


@dataclass(frozen=True)
class Client:
    process: Process
    progress: Progress
    timeout: float | None = None
    # Gets the files of other repos that the runtime asks for.
    fetch: Fetch | None = None

    def _ask(
        self, answer: type[T], name: str, *arguments: Any, seconds: float = limits.TRIAL_SECONDS
    ) -> T:
        bounds = (self.timeout or seconds, limits.TRIAL_MEMORY_BYTES)
        value: T = _decoder(answer)(
            self.process.call(name, arguments, *bounds, self.progress, self.fetch)
        )
        return value

    def _ask_optional(self, answer: type[T], name: str, *arguments: Any) -> T | None:
        value = self._ask(object, name, *arguments)
        return None if value is None else _decoder(answer)(value)

    def _compute(self, name: str, *arguments: Any, seconds: float = 0) -> Any:
        """Real weights take any amount of memory, and far longer."""
        seconds = max(self.timeout or 0, limits.LAYER_SECONDS, seconds)
        return self.process.call(name, arguments, seconds, None, self.progress, self.fetch)


class Transformers(Client):
    """What a config means, which is always asked of our own environment."""

    def meaning(self, config: dict[str, Any]) -> Meaning | None:
        return self._ask_optional(Meaning, "backends.transformers_config.read", untagged(config))

    def refusal(self, config: dict[str, Any]) -> Refusal:
        return self._ask(Refusal, "backends.transformers_config.refusal", untagged(config))

    def knows(self, model_type: object) -> bool:
        return self._ask(bool, "backends.transformers_config.knows", model_type)

    def with_defaults(self, config: dict[str, Any]) -> dict[str, Any]:
        return self._ask(
            dict[str, Any], "backends.transformers_config.with_defaults", untagged(config)
        )

    def without_module(self, config: dict[str, Any], names: list[str]) -> list[str]:
        name = "backends.transformers_config.without_module"
        return self._ask(list[str], name, untagged(config), names)

    def in_minijinja(self, template: str, tokens: dict[str, str]) -> list[EngineDifference]:
        name, seconds = "probes.minijinja_engine.differences", limits.TEMPLATE_SECONDS
        return self._ask(list[EngineDifference], name, template, tokens, seconds=seconds)

    def types_of(self, architecture: str) -> list[str]:
        return self._ask(list[str], "backends.transformers_config.types_of", architecture)


class Downloader(Client):
    """The one worker that is given the network."""

    def download(
        self, repo: str, names: list[str], settings: dict[str, Any], seconds: float
    ) -> None:
        try:
            arguments = (repo, names, settings)
            self.process.call("backends.hub.fetch", arguments, seconds, None, self.progress)
        except CannotCheck as error:
            reason = f"no answer within {seconds:.0f} s" if isinstance(error, Silent) else error
            raise CannotCheck(f"the download stopped: {reason}; try again later") from None


class Reference(Client):
    """transformers on torch."""

    def twin(
        self, job: Job, ids: list[int], image: str | None, draw: Draw, weights: str, output: str
    ) -> Trace:
        job = replace(job, config=untagged(job.config), tensors=None)
        return self._ask(
            Trace,
            "backends.transformers_model.twin",
            job,
            ids,
            image,
            draw,
            weights,
            output,
            seconds=limits.TWIN_SECONDS,
        )

    def sentences(self, job: Job, texts: list[str]) -> list[list[float]]:
        return list(self._compute("backends.transformers_sentences.embed", job, texts))

    def real(
        self,
        job: Job,
        files: list[str],
        ids: list[int],
        image: str | None,
        rounding: Rounding | None,
        output: str,
    ) -> Trace:
        job = replace(job, config=untagged(job.config), tensors=None)
        trace: Trace = decoder(Trace)(
            self._compute(
                "backends.transformers_model.real", job, files, ids, image, rounding, output
            )
        )
        return trace


class Worker(Client):
    """What an executed runtime does."""

    def lost_file(self) -> str | None:
        return self._ask_optional(str, "compat.installation.lost_file")

    def write_sample(self, job: Job) -> Habits:
        return self._ask(Habits, "probes.sample.write", job)

    def dry_run(self, job: Job) -> Attempt:
        seconds = limits.TRIAL_SECONDS + len(job.tensors or ()) / 1000
        return self._ask(Attempt, "probes.dry_run.attempt", job, seconds=seconds)

    def drops_no_fp8_scales(self, job: Job) -> bool:
        return self._ask(bool, "probes.dry_run.drops_no_scales", job)

    def refusal_to_quantize(self, settings: dict[str, Any]) -> str | None:
        return self._ask_optional(str, "probes.dry_run.refusal_of", settings)

    def tokenizer(self, job: Job) -> TokenizerFacts:
        return self._ask(TokenizerFacts, "probes.tokenizer.examine", replace(job, tensors=None))

    def encode(self, job: Job, text: str) -> list[int]:
        return self._ask(list[int], "probes.tokenizer.encode", replace(job, tensors=None), text)

    def chat(self, job: Job) -> ChatFacts:
        """With the tokenizer that was loaded last."""
        return self._ask(
            ChatFacts, "probes.tokenizer.chat", job.folder, seconds=limits.TEMPLATE_SECONDS
        )

    def sampling(self, job: Job, ids: list[int], vocabulary: int) -> tuple[SamplingFault, ...]:
        name = "probes.sampling.faults_without_weights"
        return self._ask(
            tuple[SamplingFault, ...], name, replace(job, tensors=None), ids, vocabulary
        )

    def chat_use(self, job: Job, name: UseName) -> UseOutcome:
        return self._ask(UseOutcome, "probes.chat_uses.attempt", replace(job, tensors=None), name)

    def quantized_cache(self, job: Job, group_size: int, bits: int, start: int) -> UseOutcome:
        job = replace(job, tensors=None)
        return self._ask(UseOutcome, "probes.cache_uses.quantized", job, group_size, bits, start)

    def twin_uses(
        self, job: Job, names: list[UseName], ids: list[int], window: int | None
    ) -> list[UseOutcome]:
        name = "probes.cache_uses.on_twin"
        return self._ask(
            list[UseOutcome], name, job, names, ids, window, seconds=limits.TWIN_SECONDS
        )

    def vocabularies(self, job: Job, draft: Job) -> UseOutcome:
        jobs = (replace(model, tensors=None) for model in (job, draft))
        return self._ask(UseOutcome, "probes.cache_uses.vocabularies", *jobs)

    def encoder_twin(self, job: Job, ids: list[int], pads_left: bool) -> EncoderFacts:
        return self._ask(EncoderFacts, "probes.encoders.on_twin", job, ids, pads_left)

    def longest_input(self, job: Job, beyond: int) -> int:
        return self._ask(int, "probes.encoders.longest_input", replace(job, tensors=None), beyond)

    def embed(self, job: Job, files: list[str]) -> dict[str, list[float]]:
        return dict(self._compute("probes.encoders.embed", job, files))

    def twin_slip(self, job: Job, ids: list[int]) -> Slip | None:
        return self._ask_optional(Slip, "probes.twin.slips", job, ids)

    def trace(
        self,
        job: Job,
        files: list[str],
        ids: list[int],
        image: str | None,
        output: str,
        deepest: int | None = None,
    ) -> Trace:
        trace: Trace = decoder(Trace)(
            self._compute("probes.twin.trace", job, files, ids, image, output, deepest)
        )
        return trace

    def prepare_image(self, job: Job, output: str) -> list[int]:
        return self._ask(list[int], "probes.twin.prepare_image", replace(job, tensors=None), output)

    def device(self) -> str:
        return self._ask(str, "probes.forward.device")

    def forward(
        self, job: Job, files: list[str], ids: list[int], seconds: float, logprobs_file: str | None
    ) -> ForwardFacts:
        answer = self._compute(
            "probes.forward.run", job, files, ids, logprobs_file, seconds=seconds
        )
        facts: ForwardFacts = decoder(ForwardFacts)(answer)
        if facts.failure:  # an error in mid-computation can corrupt MLX's heap, as in 0.28
            self.process.stop()
        return facts

    def adapter(self, job: Job, folder: str | None, tensors: dict[str, Tensor]) -> AdapterFacts:
        return self._ask(AdapterFacts, "probes.adapters.examine", job, folder, tensors)

    def adapter_retained(
        self, source: Job, source_files: list[str], fused: Job, fused_files: list[str]
    ) -> float | None:
        models = (source, source_files, fused, fused_files)
        kept: float | None = self._compute("probes.adapters.retained", *models)
        return kept

    def merge_retained(self, jobs: Sequence[Job], files: Sequence[list[str]]) -> float | None:
        """Of a base, the merge that is expected of it, and a fused model."""
        kept: float | None = self._compute("probes.adapters.retained_of_merge", jobs, files)
        return kept
