"""Run transformers' own image processor, as the reference for the runtime's."""

from ..protocol import Job, Obstacle, calls, one_line
from ..protocol.fingerprints import ArraySummary
from ..sample_images import comparison_images, summary_of


@calls.reference_images.handler
def reference_images(job: Job) -> dict[str, ArraySummary]:
    """Summarise the pixel values that the processor returns for a large and a small image."""
    from transformers import AutoImageProcessor

    try:
        trusted = job.trust_remote_code
        processor = AutoImageProcessor.from_pretrained(job.folder, trust_remote_code=trusted)
        made = {name: processor(images=[image]) for name, image in comparison_images().items()}
        return {name: summary_of(inputs["pixel_values"]) for name, inputs in made.items()}
    except Exception as error:
        raise Obstacle(f"transformers' processor does not run ({one_line(error)})") from None
