"""The ``--help`` page. It replaces Typer's, which shows Python type names and splits words."""

import itertools
import shutil
import textwrap
from typing import Any

from typer.core import TyperCommand, TyperOption

_OPENING = """\
Usage: validate-model TARGET... [options]
       validate-model [options] --dry-run COMMAND...

Examples:
  validate-model org/name                      Will it run? Reads only headers
  validate-model org/name --mac 32GB --fit     Will it fit? In how many bits?
  validate-model --dry-run mlx_lm.lora ...     Will my own command work?
  validate-model org/name --serving            With tools, batches, a draft?
  validate-model my-model --fix --into fixed   Write a repaired copy
  validate-model my-4bit --against org/name    Compare with its source
  validate-model my-4bit --publish me/my-4bit  Check, upload and verify
  validate-model --explain "Missing 3 parameters"

Will this model load and compute the right thing on Apple silicon? If not, why?
A TARGET is a folder, a config.json, org/name, org/name@revision or a URL.
Exit 0: passed or warned. 1: failed. 2: something could not be checked.
"""
_COLUMN = 28
PANELS = (
    CHECKING := "Checking",
    MEMORY := "Memory",
    SERVING := "Serving",
    COMPARING := "Fine-tunes and conversions",
    ACTING := "Repair and publish",
    REPORT := "Report",
    SWEEPS := "Sweeps",
    ABOUT := "About",
)


class PlainHelp(TyperCommand):
    """A Typer command whose help lists the options by panel, in plain text."""

    def get_help(self, ctx: Any) -> str:
        """Write the page that ``--help`` prints."""
        wrapper = textwrap.TextWrapper(
            min(max(shutil.get_terminal_size().columns, 60), 100),
            subsequent_indent=" " * _COLUMN,
            break_long_words=False,
            break_on_hyphens=False,
        )
        options = [option for option in self.params if isinstance(option, TyperOption)]
        options.sort(key=lambda option: PANELS.index(str(option.rich_help_panel)))
        lines = [_OPENING.rstrip()]
        for panel, group in itertools.groupby(options, lambda option: option.rich_help_panel):
            lines += ["", f"{panel}:"]
            for option in group:
                names = ", ".join([*sorted(option.opts, key=len), *option.secondary_opts])
                wrapper.initial_indent = f"  {names} {option.metavar or ''} ".ljust(_COLUMN)
                lines.append(wrapper.fill(option.help or ""))
        return "\n".join(lines)
