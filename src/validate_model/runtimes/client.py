"""The parent's client for the worker, with a typed method for each remote call."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, ParamSpec, TypeVar, get_type_hints

from validate_model.runtimes.process import Fetch, NoAnswer, Process
from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck
from validate_model.schema.json_text import untagged
from validate_model.schema.options import Progress
from validate_model.worker.protocol import ForwardFacts, Job, calls
from validate_model.worker.protocol.codec import decoder
from validate_model.worker.protocol.commands import WholeRun
from validate_model.worker.protocol.conversation import Conversation, Topic
from validate_model.worker.protocol.procedure import Procedure
from validate_model.worker.protocol.rare_requests import RareRequest

P = ParamSpec("P")
R = TypeVar("R")
_SECONDS = {
    "trial": limits.TRIAL_SECONDS,
    "template": limits.TEMPLATE_SECONDS,
    "twin": limits.TWIN_SECONDS,
}


@dataclass(frozen=True)
class Client:
    """A worker process, with the timeout and the progress callback of one check."""

    process: Process
    progress: Progress
    timeout: float | None = None
    # Gets the files of other repos that the runtime asks for.
    fetch: Fetch | None = None

    def ask(self, procedure: Procedure[P, R], *arguments: P.args, **_: P.kwargs) -> R:
        """Call the worker, with the time and memory limits for the procedure's kind of work."""
        sent = tuple(self._prepared(value, procedure.with_tensors) for value in arguments)
        tensors = sum(len(value.tensors or ()) for value in sent if isinstance(value, Job))
        seconds = self.timeout or _SECONDS.get(procedure.work, 0) + tensors / 1000
        if procedure.work == "weights":
            if self.process.environment.as_metal:
                raise CannotCheck("this model computes only on Metal; check it on a Mac", "machine")
            seconds = max(seconds, limits.LAYER_SECONDS)
        memory = limits.TRIAL_MEMORY_BYTES if procedure.work in _SECONDS else None
        name = procedure.signature.__name__
        answer = self.process.call(name, sent, seconds, memory, self.progress, self.fetch)
        result: R = _answer_decoder(procedure.signature)(answer)
        return result

    def _prepared(self, value: Any, with_tensors: bool) -> Any:
        return (
            replace(value, tensors=None) if isinstance(value, Job) and not with_tensors else value
        )


@functools.cache
def _answer_decoder(signature: Callable[..., Any]) -> Callable[[Any], Any]:
    return decoder(get_type_hints(signature)["return"])


class Method(Generic[P, R]):
    """A descriptor that exposes a ``Procedure`` as a method of a client."""

    def __init__(self, procedure: Procedure[P, R]) -> None:
        self._procedure = procedure

    def __get__(self, client: Client, owner: type) -> Callable[P, R]:
        method: Callable[..., R] = functools.partial(client.ask, self._procedure)
        return method


class _TransformersClient(Client):
    """Decodes tagged floats in configs before sending, as transformers does that only for files."""

    def _prepared(self, value: Any, with_tensors: bool) -> Any:
        if isinstance(value, Job):
            return replace(value, config=untagged(value.config), tensors=None)
        return untagged(value) if isinstance(value, dict) else value


class Transformers(_TransformersClient):
    """Parses configs with transformers. Always runs in validate-model's own environment."""

    meaning = Method(calls.meaning)
    refusal = Method(calls.refusal)
    knows = Method(calls.knows)
    with_defaults = Method(calls.with_defaults)
    without_module = Method(calls.without_module)
    types_of = Method(calls.types_of)
    in_minijinja = Method(calls.in_minijinja)
    in_swift_jinja = Method(calls.in_swift_jinja)


class Reference(_TransformersClient):
    """Runs a model in transformers, on torch."""

    twin = Method(calls.reference_twin)
    real = Method(calls.reference_pass)
    images = Method(calls.reference_images)
    sentences = Method(calls.reference_vectors)


class Downloader(Client):
    """The only worker that has network access."""

    def download(
        self, repo: str, names: list[str], settings: dict[str, Any], seconds: float
    ) -> None:
        """Download files into the Hub cache, and give up after ``seconds`` of silence."""
        try:
            replace(self, timeout=seconds).ask(calls.download, repo, names, settings)
        except CannotCheck as error:
            reason = f"no answer within {seconds:.0f} s" if isinstance(error, NoAnswer) else error
            raise CannotCheck(f"the download stopped: {reason}; try again later") from None


class Worker(Client):
    """Runs a model in an executed runtime."""

    lost_file = Method(calls.lost_file)
    write_sample = Method(calls.write_sample)
    lazy_load = Method(calls.lazy_load)
    drops_no_fp8_scales = Method(calls.drops_no_fp8_scales)
    quantized_failure = Method(calls.quantized_failure)
    refusal_to_quantize = Method(calls.refusal_to_quantize)
    tokenizer = Method(calls.tokenizer)
    encode = Method(calls.encode)
    chat = Method(calls.chat)
    sampling = Method(calls.sampling)
    quantized_cache = Method(calls.quantized_cache)
    twin_use = Method(calls.twin_use)
    vocabularies = Method(calls.vocabularies)
    encoder_twin = Method(calls.encoder_twin)
    longest_input = Method(calls.longest_input)
    embed = Method(calls.embed)
    twin_cache_mismatch = Method(calls.twin_cache_mismatch)
    trace = Method(calls.trace)
    twin_fingerprint = Method(calls.twin_fingerprint)
    processed_images = Method(calls.processed_images)
    prepare_image = Method(calls.prepare_image)
    device = Method(calls.device)
    first_audio = Method(calls.first_audio)
    adapter = Method(calls.adapter)
    adapter_retained = Method(calls.adapter_retained)
    merge_retained = Method(calls.merge_retained)
    working_set = Method(calls.working_set)
    weight_bytes = Method(calls.weight_bytes)
    sizes = Method(calls.sizes)
    prefill_graph = Method(calls.prefill_graph)
    image_graph = Method(calls.image_graph)
    failure_after_a_batch = Method(calls.failure_after_a_batch)
    parse_command = Method(calls.parse_command)
    write_model = Method(calls.write_model)
    generate = Method(calls.generate)
    train = Method(calls.train)
    training_setup = Method(calls.training_setup)
    training_loops = Method(calls.training_loops)
    training_graph = Method(calls.training_graph)
    read_data = Method(calls.read_data)
    encode_rows = Method(calls.encode_rows)
    split = Method(calls.split)

    def forward(
        self, job: Job, files: list[str], ids: list[int], seconds: float, logprobs_file: str | None
    ) -> ForwardFacts:
        """Run the real weights, allowing at least ``seconds`` for a layer."""
        patient = replace(self, timeout=max(self.timeout or 0, seconds))
        facts = patient.ask(calls.forward, job, files, ids, logprobs_file)
        if facts.failure:  # an error in mid-computation can corrupt MLX's heap, as in 0.28
            self.process.stop()
        return facts

    def converse(
        self, run: WholeRun, model_name: str | None, topics: list[Topic], rare: list[RareRequest]
    ) -> Conversation:
        """Send test chats to a server, then stop the worker to free its threads and port."""
        with self.process.replaced_afterwards():
            return self.ask(calls.converse, run.twin.job, run, model_name, topics, rare)
