"""Rules for the settings of ``mlx_lm.lora``, under ``--dry-run``."""

from collections.abc import Iterator

from validate_model.analysis.commands.outcomes import Trained
from validate_model.analysis.commands.training_data import UnreadSplit
from validate_model.rules.commands import COMMAND_FAILS, COMMAND_MISLEADS
from validate_model.rules.rule import Claim
from validate_model.schema.phrasing import quote_names


@COMMAND_MISLEADS.check
def training_settings_do_nothing(trained: Trained) -> Iterator[Claim]:
    settings = trained.command.settings
    # With no key that fits, the command stops, which is a finding of its own.
    if (idle := trained.setup.idle_keys) and not trained.setup.failure:
        message = f"`lora_parameters.keys` has {quote_names(idle)}, which no trained layer has"
        fix = "Give each key as its path within a layer, such as `self_attn.q_proj`."
        yield Claim(message, fix, subject="lora_parameters.keys")
    if not trained.setup.trainable_parameters:
        return
    given = settings["lora_parameters"] if settings["fine_tune_type"] != "full" else {}
    if unread := [str(key) for key in given if key not in ("rank", "scale", "dropout", "keys")]:
        message = f"`lora_parameters` has {quote_names(unread)}, which the trainer ignores"
        yield Claim(message, "It reads `rank`, `scale`, `dropout` and `keys`.", subject=unread[0])
    if dropped := trained.setup.not_resumed:
        message = (
            f"{len(dropped):,} tensors of `--resume-adapter-file`, such as `{dropped[0]}`, fit no "
            "parameter, and are dropped in silence"
        )
        fix = "Resume with the model, type, layers and keys that it was trained with."
        yield Claim(message, fix, subject="--resume-adapter-file", effect="wrong-output")
    if settings["learning_rate"] == 0 and not settings.get("lr_schedule"):
        message = "`--learning-rate` is 0, so the weights never change"
        yield Claim(message, "Leave it out, which gives 1e-5.", subject="--learning-rate")
    if settings["iters"] < (steps := settings.get("grad_accumulation_steps", 1)):
        message = f"`--iters` is {settings['iters']}, but the weights first change at step {steps}"
        yield Claim(message, "Raise `--iters`.", subject="--iters")


@COMMAND_MISLEADS.check
def validation_data_has_another_name(unread: UnreadSplit) -> Iterator[Claim]:
    message = f"the trainer does not read `{unread.name}`, and so has no validation data"
    yield Claim(message, "Rename it to `valid.jsonl`.", unread.name, folder=unread.folder)


@COMMAND_FAILS.check
def tracker_is_unknown_or_not_installed(trained: Trained) -> Iterator[Claim]:
    if names := trained.unusable_trackers:
        message = f"`--report-to` names {quote_names(names)}, which is unknown or not installed"
        yield Claim(message, "Name `wandb` or `swanlab`, and install it.", subject="--report-to")
