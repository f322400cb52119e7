"""Run text-to-speech on the real weights, stopping after the first audio chunk."""

import re

import mlx.core as mx

from ..backends import backend_for, is_silent
from ..compat.cpu_kernels import cpu_kernels
from ..protocol import FirstAudio, Job, Obstacle, calls
from .failures import describe
from .loading import load_real

# The errors that mlx-audio's models raise when their few allowed tokens make no audio frame.
_TOO_FEW_TOKENS_MESSAGE = re.compile(
    r"no (valid )?(audio|speech|codes)|empty|size 0|at least one", re.I
)


@calls.first_audio.handler
def first_audio(job: Job, files: list[str]) -> FirstAudio:
    backend = backend_for(job)
    with cpu_kernels():
        model = load_real(backend, files)
        try:
            audio = backend.first_audio(model)
            return FirstAudio(finite=bool(mx.isfinite(audio).all()), silent=is_silent(audio))
        except Exception as error:
            failure = describe(error, "trace")
    if failure.phase == "trace" and _TOO_FEW_TOKENS_MESSAGE.search(failure.message):
        raise Obstacle(f"its first tokens make no audio ({failure})")
    return FirstAudio(failure)
