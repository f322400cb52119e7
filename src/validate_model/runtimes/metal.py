"""What Metal fuses in each release of MLX, and the worker that traces a model for Metal."""

import sys
import tomllib

from packaging.version import Version

from validate_model.runtimes.process import Environment
from validate_model.runtimes.registry import DATA
from validate_model.worker.protocol import EnvironmentInfo
from validate_model.worker.protocol.graphs import FusedAttention

# Before this release, MLX's exporter gives no shapes.
_EXPORTS_SHAPES = Version("0.30")


def fusion_of(environment_info: EnvironmentInfo) -> FusedAttention:
    """What Metal fuses in the MLX of an environment."""
    version = Version(environment_info.versions.get("mlx", "0")).release
    releases = tomllib.loads((DATA / "metal" / "attention.toml").read_text("utf-8"))["releases"]
    entry = next(entry for entry in releases if Version(entry["since"]).release <= version)
    return FusedAttention(tuple(entry["prefill"]), tuple(entry["decode"]), entry["in_training"])


def exports_shapes(environment_info: EnvironmentInfo) -> bool:
    """Whether the MLX of an environment can export a graph that can be replayed."""
    return Version(environment_info.versions.get("mlx", "0")) >= _EXPORTS_SHAPES


def tracing_environment(environment: Environment, environment_info: EnvironmentInfo) -> Environment:
    """The environment that traces for Metal. An old one lends its runtime's code to our MLX."""
    if exports_shapes(environment_info):
        return environment._replace(as_metal=True)
    return environment._replace(
        python=sys.executable, kind="ours", as_metal=True, package=environment_info.folder
    )
