"""Run transformers on torch as the reference, on a tiny random model or on the real weights."""

import contextlib
import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from .. import channel
from ..compat import torch_loading
from ..module_paths import SMALL_INPUT_RMS, is_norm, is_recorded
from ..protocol import (
    Failure,
    Job,
    ModuleCall,
    Obstacle,
    RandomWeights,
    Rounding,
    Trace,
    calls,
    one_line,
)
from ..random_weights import random_weight
from . import transformers_config, transformers_speech

_MAX_TWIN_PARAMETERS = 200_000_000
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)


@contextlib.contextmanager
def _errors_as_obstacle(action: str) -> Iterator[None]:
    try:
        yield
    except Obstacle:
        raise
    except Exception as error:
        raise Obstacle(
            f"transformers cannot {action}: {type(error).__name__}: {one_line(error)}"
        ) from None


def _build_model_without_weights(job: Job) -> Any:
    """Build the model with real buffers, and with parameters that hold no data."""
    Path(job.folder, "config.json").write_text(json.dumps(job.config))
    # Eager attention is used, since the fused attention kernels drop soft-capping.
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    if transformers_config.knows(job.config.get("model_type")):
        config = transformers_config.for_model(job.config)
    elif "auto_map" in job.config and job.trust_remote_code:
        options["trust_remote_code"] = True
        config = transformers.AutoConfig.from_pretrained(job.folder, trust_remote_code=True)
    else:
        advice = "; --trust-remote-code runs the repo's own" if "auto_map" in job.config else ""
        raise Obstacle(
            f"transformers lacks the architecture {job.config.get('model_type')!r}{advice}"
        )
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    if job.task == "transcribe":
        auto = transformers_speech.auto_class(config)
    elif not job.generates:
        auto = _encoder_class(job)
    with torch_loading.parameters_without_data():
        try:
            return auto.from_config(config, **options).eval()
        except ImportError:
            # Some vision towers need another library, so the text model is built alone if no image
            # is used.
            if job.with_images or not sees:
                raise
            text = config.get_text_config(decoder=True)
            return transformers.AutoModelForCausalLM.from_config(text, **options).eval()


def _encoder_class(job: Job) -> Any:
    if job.task == "embed":
        return transformers.AutoModel
    if "ForTokenClassification" in str(job.config.get("architectures")):
        return transformers.AutoModelForTokenClassification
    return transformers.AutoModelForSequenceClassification


def _run_model(model: Any, ids: Any, inputs: dict[str, Any]) -> Any:
    """Run the model, and return its output in the shape of a backend's ``logits``."""
    if model.can_generate():
        return model(input_ids=ids, use_cache=False, **inputs).logits
    if hasattr(model, "get_text_features"):
        return torch.nn.functional.normalize(model.get_text_features(ids).pooler_output)[None]
    output = model(input_ids=ids)
    return output.logits.reshape(1, 1, -1) if "logits" in output else output.last_hidden_state


@calls.reference_twin.handler
def twin(
    job: Job, ids: list[int], media: str | None, draw: RandomWeights, weights: str, output: str
) -> Trace:
    """Run a tiny copy of the model on random weights, and save the weights and the trace."""
    with _errors_as_obstacle("run the tiny test copy"):
        model = _build_model_without_weights(replace(job, with_images=bool(media)))
        if (size := sum(p.numel() for p in model.parameters())) > _MAX_TWIN_PARAMETERS:
            raise Obstacle(f"the tiny test copy cannot be shrunk below {size:,} parameters")
        _randomise_weights(model, *draw)
        if media and job.task == "transcribe":
            transformers_speech.make_weights_portable(model)
            save_file({"features": transformers_speech.features_for(model)}, media)
        # A multimodal wrapper may tie `lm_head` though its text config says not to. The runtime
        # then needs the head saved too.
        text = job.config.get("text_config") or job.config
        untied = text.get("tie_word_embeddings") is False and job.generates
        published = torch_loading.published_tensors(model, with_tied=untied)
        if {"text_config", "vision_config"} <= job.config.keys() - vars(model.config).keys():
            published = {_name_in_multimodal_model(name): t for name, t in published.items()}
        save_file({name: t.contiguous().clone() for name, t in published.items()}, weights)
        return _trace_forward_pass(model, ids, load_file(media) if media else {}, output, None)


def _name_in_multimodal_model(name: str) -> str:
    """A tensor's published name, for a language model that was built without its towers."""
    return re.sub(r"^model\.", "model.language_model.", name)


def _randomise_weights(model: Any, seed: int, zeroed: tuple[str, ...]) -> None:
    """Fill a model with random weights, norms and biases too, since their defaults hide faults."""
    torch.manual_seed(seed)
    state = {}
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point() or (not tensor.is_meta and not tensor.isfinite().all()):
            state[name] = torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor
        elif name.endswith(zeroed):
            state[name] = torch.zeros(tensor.shape)
        else:
            initial = 0 if name.endswith("bias") else 1
            state[name] = random_weight(name, torch.randn(tensor.shape), initial)
    model.load_state_dict(state, assign=True)
    model.tie_weights()
    # In bfloat16, transformers rounds a constant such as Gemma's embedding scale. Some runtimes
    # round it in any dtype, so a retry with another seed rounds it too.
    for constant in (buffer for buffer in model.buffers() if seed and buffer.ndim == 0):
        constant.copy_(constant.bfloat16())


@calls.reference_pass.handler
def real(
    job: Job,
    files: list[str],
    ids: list[int],
    media: str | None,
    rounding: Rounding | None,
    output: str,
) -> Trace:
    """Trace the real weights in float32, or with ``rounding`` to measure the rounding error."""
    try:
        return _trace_real_weights(job, files, ids, media, rounding, output)
    except Obstacle as obstacle:
        return Trace(failure=Failure("build", "Obstacle", str(obstacle)))


def _trace_real_weights(
    job: Job,
    files: list[str],
    ids: list[int],
    media: str | None,
    rounding: Rounding | None,
    output: str,
) -> Trace:
    with _errors_as_obstacle("read the weights"):
        model = _build_model_without_weights(job)
        dtype = getattr(torch, rounding.dtype) if rounding else torch.float32

        def prepare(path: str, weight: Any) -> Any:
            channel.progress(f"reference: {path}")
            if rounding and rounding.bits and weight.ndim > 1:
                weight = _simulate_quantization(weight, rounding.bits, rounding.group_size)
            return weight.to(dtype)

        with torch_loading.streaming(model, files, prepare):
            return _trace_forward_pass(model, ids, load_file(media) if media else {}, output, 1)


def _simulate_quantization(weight: Any, bits: int, group: int) -> Any:
    if weight.shape[-1] % group:
        return weight
    rounded = torch.empty_like(weight)
    for rows, out in zip(
        weight.reshape(-1, group).split(2**16), rounded.view(-1, group).split(2**16), strict=True
    ):
        low, high = rows.float().aminmax(dim=-1, keepdim=True)
        step = ((high - low) / (2**bits - 1)).clamp_min(1e-12)
        out.copy_(((rows - low) / step).round() * step + low)
    return rounded


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) and value.numel() else []


@contextlib.contextmanager
def recording_calls(
    model: Any, deepest: int | None
) -> Iterator[tuple[list[ModuleCall], dict[str, Any]]]:
    """Record each torch module's input and output while the context is active."""
    calls: list[ModuleCall] = []
    arrays: dict[str, Any] = {}
    open_calls: list[int] = []
    paths = {
        module: path
        for path, module in model.named_modules()
        if path and is_recorded(path, deepest)
    }

    def save_activation(name: str, tensor: Any) -> None:
        if tensor.ndim == 4 and tensor.shape[-1] == tensor.shape[-2] > 1024:
            # Attention weights over an image's patches are too large to keep.
            return
        arrays[name] = tensor.to(torch.float32, copy=True).contiguous()

    def before_forward(module: Any, args: Any, kwargs: Any) -> None:
        for tensor in _tensors_in([args, kwargs.get("hidden_states"), kwargs])[:1]:
            save_activation(f"{len(calls)}.in", tensor)
        parent = open_calls[-1] if open_calls else None
        open_calls.append(len(calls))
        calls.append(
            ModuleCall(
                paths[module], type(module).__name__, parent, any(True for _ in module.parameters())
            )
        )

    def after_forward(module: Any, args: Any, output: Any) -> None:
        number = open_calls.pop()
        if deepest is None and is_norm(type(module).__name__) and len(args) == 1:
            faint = args[0] * SMALL_INPUT_RMS / (args[0].square().mean() + 1e-30).sqrt()
            save_activation(f"{number}.faint", _tensors_in(module.forward(faint))[0])
        for position, tensor in enumerate(_tensors_in(output)[:3]):
            save_activation(f"{number}.out.{position}", tensor)

    with contextlib.ExitStack() as hooks:
        for module in paths:
            hooks.enter_context(module.register_forward_pre_hook(before_forward, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after_forward))
        yield calls, arrays


def _image_as_patches(pixels: Any, side: int) -> dict[str, Any]:
    """Split an image into patches, as transformers' Gemma 4 processor and mlx-vlm's tower do."""
    grid = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
    places = torch.cartesian_prod(*map(torch.arange, grid.shape[1:3])).flip(-1)
    return {"pixel_values": grid.flatten(3).flatten(1, 2), "image_position_ids": places[None]}


def _image_inputs(model: Any, ids: list[int], media: dict[str, Any]) -> dict[str, Any]:
    """Convert the output of mlx-vlm's processor to arguments for transformers' ``forward``."""
    takes = inspect.signature(model.forward).parameters
    # A single prompt has no padding, so it needs no attention mask.
    inputs = {k: value for k, value in media.items() if k in takes and k != "attention_mask"}
    if model.config.model_type == "internvl" and "pixel_values" in inputs:
        # transformers' InternVL takes the image tiles without a batch axis.
        inputs["pixel_values"] = inputs["pixel_values"].flatten(0, -4)
    if "image_position_ids" in takes.keys() - inputs and "pixel_values" in inputs:
        inputs |= _image_as_patches(inputs["pixel_values"], model.config.vision_config.patch_size)
    if media:
        for marks in {"mm_token_type_ids", "token_type_ids"} & (takes.keys() - inputs):
            inputs[marks] = (torch.tensor([ids]) == model.config.image_token_id).long()
    return inputs


def _trace_forward_pass(
    model: Any, ids: list[int], media: dict[str, Any], output: str, deepest: int | None
) -> Trace:
    with recording_calls(model, deepest) as (calls, arrays):
        if "features" in media:
            logits = transformers_speech.outputs_for(model, media["features"], torch.tensor([ids]))
        else:
            logits = _run_model(model, torch.tensor([ids]), _image_inputs(model, ids, media))
    save_file(arrays | {"logits": logits.float().contiguous()}, output)
    return Trace(tuple(calls))
