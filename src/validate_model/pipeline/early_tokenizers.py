"""With very many tensors, a second worker loads the tokenizer while the first builds the model."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

from validate_model.analysis.repo.tokenizer_files import is_empty
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.runtimes.client import Worker
from validate_model.runtimes.pool import borrow_worker
from validate_model.runtimes.process import Environment
from validate_model.worker.protocol import Job
from validate_model.worker.protocol.tokenizers import TokenizerFacts

MANY_TENSORS = 60_000  # with fewer, a second worker's imports cost more than it saves


@dataclass(frozen=True)
class EarlyTokenizer:
    """A tokenizer that a second worker is loading."""

    worker: Worker
    job: Job
    loading: Future[TokenizerFacts]

    def usable_facts(self, job: Job) -> TokenizerFacts | None:
        """Return the early tokenizer's facts, unless the config has changed or it failed."""
        if job.config != self.job.config or self.loading.exception():
            return None
        facts = self.loading.result()
        return None if facts.failure or is_empty(facts) else facts


@contextmanager
def loading_early(
    job: Job, contents: Mapping[str, bytes], environment: Environment, timeout: float | None
) -> Iterator[EarlyTokenizer]:
    """Start loading a job's tokenizer in a second worker, which ends with the block."""
    # Use a separate folder, since each worker writes its job's config into the job's folder.
    with (
        temporary_folder(contents) as folder,
        borrow_worker(environment) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        worker, own = Worker(process, lambda _: None, timeout), replace(job, folder=str(folder))
        try:
            yield EarlyTokenizer(worker, own, pool.submit(worker.tokenizer, own))
        finally:
            process.retire()  # otherwise an interrupted check would wait for the load
