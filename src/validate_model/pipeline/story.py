"""The stages of a check, in the order in which they run.

Each stage's ``@stage`` decorator declares what it needs and yields. Optional stages are imported
only when their option is given, since they load NumPy and other heavy modules.
"""

from collections.abc import Iterator

from validate_model.loaders.targets import Target
from validate_model.pipeline.stage import StageFunction
from validate_model.pipeline.stages import (
    audio,
    config,
    drafts,
    encoders,
    files,
    history,
    idle_options,
    memory,
    metal_kernels,
    model,
    own_twin,
    prediction,
    text,
    vision,
    weights,
)
from validate_model.schema.commands import Command
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.workload import Workload


def stages_for(evidence: Evidence) -> Iterator[StageFunction]:
    """Yield the stages of a check that starts from this evidence."""
    options = evidence[Options]
    # Read the repo, and choose its runtimes.
    yield from (config.read, files.find, files.find_unopened)
    # In each runtime, build the model on weights that hold no data.
    yield from (files.note_lost, model.prepare_job, model.load, model.trace, model.find_misreads)
    yield from (memory.measure, text.tokenize, encoders.declare, encoders.encode, history.recall)
    yield vision.see
    # Run the real weights, if they are available.
    yield from (weights.forward, own_twin.check_cached_steps, weights.scan, weights.compare_head)
    yield audio.speak
    if options.passage:
        from validate_model.pipeline.stages import passage

        yield passage.measure_loss
    yield text.sample
    if options.reference:
        from validate_model.pipeline.stages import reference, reference_images

        yield from (reference.compare, reference_images.compare_processor)
    # A runtime that is not run here is predicted from those runs.
    yield from (prediction.predict, prediction.note_reading)
    # Exercise the model as the user will: with a draft model, a command or a server.
    yield drafts.examine_draft
    if evidence.get(Command):
        from validate_model.pipeline.stages.commands import generating, training, writing

        yield from (writing.dry_run_command, training.dry_run_command, generating.dry_run_command)
        yield generating.read_server_flags
    if evidence.get(Command) or evidence[Workload].tried_uses:
        from validate_model.pipeline.uses import rare_requests
        from validate_model.pipeline.uses import stages as serving

        yield from (serving.hold_conversation, rare_requests.send_rare_requests, serving.try_uses)
    yield from (memory.predict, metal_kernels.check_kernels)
    if options.mac:
        from validate_model.pipeline.stages import speed

        yield speed.predict
    # Last come the stages about the whole target, rather than one runtime.
    yield config.settle_suspects
    yield from _beside_other_models(evidence)
    if options.pre_publish:
        from validate_model.pipeline.stages import publishing

        yield publishing.inspect
    yield idle_options.report_idle_options


def _beside_other_models(evidence: Evidence) -> Iterator[StageFunction]:
    """Yield the stages that involve a second model or release, such as an adapter or a source."""
    options = evidence[Options]
    if evidence[Target].is_adapter or options.adapter:
        from validate_model.pipeline.stages import adapters

        yield from (adapters.on_its_base, adapters.on_the_target)
    if options.reference:
        from validate_model.pipeline.stages import reference

        yield reference.refuse_predictions
    if options.against:
        from validate_model.pipeline.stages import conversion

        yield conversion.compare
    if options.oldest:
        from validate_model.pipeline.stages import oldest

        yield oldest.search
