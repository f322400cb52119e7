"""Open a target, and give it the examination that its kind and the options call for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from validate_model.inquiry import adapters
from validate_model.inquiry.case import Case
from validate_model.inquiry.opening import open_case
from validate_model.inquiry.pipeline import examine_model
from validate_model.inquiry.upload_check import check_upload
from validate_model.loaders.targets import HubRepo
from validate_model.loaders.worker import Progress, borrowed
from validate_model.schema.errors import CannotCheck
from validate_model.schema.options import Options


@contextmanager
def examined(
    target: str, options: Options, progress: Progress, pinned: HubRepo | None = None
) -> Iterator[Case]:
    with borrowed() as worker, ExitStack() as cleanup:
        case = open_case(target, options, worker, progress, cleanup, pinned)
        if options.trust_remote_code and any(n.endswith(".py") for n in case.snapshot.contents):
            cleanup.callback(worker.retire)  # a repo's code may change the runtime for good
        if adapters.is_adapter(case):
            adapters.examine_adapter(case)
        else:
            examine_model(case)
        if options.against:
            from validate_model.inquiry.conversion import compare

            with case.stage("against"):
                if adapters.is_adapter(case):
                    raise CannotCheck(
                        "--against takes a fused model, with the adapter as --adapter"
                    )
                compare(case, options.against)
        elif options.adapter:
            with case.stage("adapter"):
                adapters.examine_attached(case, options.adapter, case)
        if options.pre_publish:
            with case.stage("publishing"):
                check_upload(case)
        _blame_no_damaged_copy(case)
        yield case


def _blame_no_damaged_copy(case: Case) -> None:
    """Hashing takes as long as the scan, so it waits until the weights are under suspicion."""
    folder, headers = case.snapshot.folder, case.snapshot.headers
    if not (isinstance(case.location, HubRepo) and folder and case.depth == "weights"):
        return
    from validate_model.loaders.hub_cache import damaged_copy, is_damaged

    suspected = any(f.severity != "info" and f.file in (None, *headers) for f in case.findings)
    suspected |= any(stage.missed and not stage.blocked for stage in case.stages)
    if suspected and any(is_damaged(folder / name) for name in headers):
        raise damaged_copy(case.location)
