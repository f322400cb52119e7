"""Findings about a vision tower, its processor and its image tokens."""

import re
from collections.abc import Iterator
from typing import Any

from validate_model.rules import catalog
from validate_model.rules.phrasing import listed
from validate_model.schema.evidence import Attempt, TokenizerFacts
from validate_model.schema.header import Tensor
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import CONFIG, Snapshot

PREPROCESSOR = "preprocessor_config.json"
_TOWER = re.compile(r"vis(ion|ual)|image_|vit|vpm|multi_modal|mm_projector|connector|patch_emb")
_TOKEN_KEYS = ("image_token_id", "image_token_index")


def lacks_processor(snapshot: Snapshot) -> bool:
    return PREPROCESSOR not in snapshot.sizes and "processor_config.json" not in snapshot.sizes


def static_findings(snapshot: Snapshot, tensors: dict[str, Tensor]) -> Iterator[Finding]:
    """What the names alone show, for when mlx-vlm is not there to be run."""
    if not any(map(_TOWER.search, tensors)):
        yield from disabled_findings(("vision_tower",))
    elif lacks_processor(snapshot):
        yield _no_processor()


def disabled_findings(modules: tuple[str, ...]) -> Iterator[Finding]:
    message = f"the config has `vision_config`, but the weights hold nothing for {listed(modules)}"
    if any(map(_TOWER.search, modules)):
        yield catalog.TOWER_MISSING(
            f"{message}, so any image fails", file=CONFIG, subject="vision_config"
        )
    else:
        message = f"the weights hold nothing for {listed(modules)}, which is switched off"
        yield catalog.TOWER_MISSING(message, subject=modules[0], severity="warning")


def _no_processor(detail: str = "") -> Finding:
    message = f"the repo has no `{PREPROCESSOR}`, so images cannot be prepared{detail}"
    return catalog.PROCESSOR_BROKEN(message, file=PREPROCESSOR, subject=PREPROCESSOR)


def image_findings(
    seen: Attempt, config: dict[str, Any], tokenizer: TokenizerFacts | None, snapshot: Snapshot
) -> Iterator[Finding]:
    failure = seen.failure
    key = next((key for key in _TOKEN_KEYS if isinstance(config.get(key), int)), None)
    if failure and failure.phase == "processor":
        if "trust_remote_code" in failure.message:
            yield catalog.REPO_CODE(
                "the processor is code in the repo, which was not run", subject="auto_map"
            )
        elif lacks_processor(snapshot):
            yield _no_processor(f": {failure}")
        else:
            message = f"the processor fails on one image: {failure}"
            yield catalog.PROCESSOR_BROKEN(message, file=PREPROCESSOR, subject=PREPROCESSOR)
    elif key and seen.image_prompt and config[key] not in seen.image_prompt:
        added = tokenizer.added if tokenizer else {}
        marks = [i for i in seen.image_prompt if re.search("im(a)?g", added.get(i, ("",))[0], re.I)]
        actual = max(marks, key=marks.count, default=None)
        marked = (
            f"with id {actual} (`{added[actual][0]}`)" if actual is not None else "with no such id"
        )
        yield catalog.IMAGE_TOKENS(
            f"`{key}` is {config[key]}, but the processor and chat template mark an image {marked}",
            f"Set `{key}` to {actual}."
            if actual is not None
            else "Make the chat template write the image token.",
            file=CONFIG,
            subject=key,
            effect="crash" if failure else "wrong-output",
        )
    elif failure:
        place = f" in `{failure.module}`" if failure.module else ""
        yield catalog.IMAGE_TOKENS(
            f"what the processor makes of an image does not fit the tower{place}: {failure}",
            f"Make the patch, merge and image sizes in `{PREPROCESSOR}` agree with "
            "`vision_config`.",
            file=PREPROCESSOR,
            subject=PREPROCESSOR,
        )
    elif lacks_processor(snapshot):
        message = f"the repo has no `{PREPROCESSOR}`, so images are prepared with default settings"
        yield catalog.PROCESSOR_BROKEN(
            message,
            file=PREPROCESSOR,
            subject=PREPROCESSOR,
            severity="warning",
            effect="wrong-output",
        )
