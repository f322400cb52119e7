"""Choose the MLX release and the worker environment with which a model is traced for Metal."""

import sys

from packaging.version import Version

from validate_model.runtimes.chips import Chip
from validate_model.runtimes.process import Environment
from validate_model.worker.protocol import EnvironmentInfo
from validate_model.worker.protocol.routing import Metal

# Before this release, MLX's exporter gives no shapes.
_EXPORTS_SHAPES = Version("0.30")


def metal_of(environment_info: EnvironmentInfo, chip: Chip | None = None) -> Metal:
    """Describe an environment's MLX release on a chip. Without a chip, assume one before the M5."""
    release = Version(environment_info.versions.get("mlx", "0")).release
    return Metal(release, bool(chip and chip.is_m5))


def exports_shapes(environment_info: EnvironmentInfo) -> bool:
    """Whether the MLX of an environment can export a graph that can be replayed."""
    return Version(environment_info.versions.get("mlx", "0")) >= _EXPORTS_SHAPES


def tracing_environment(environment: Environment, environment_info: EnvironmentInfo) -> Environment:
    """Return the environment that traces for Metal.

    If its MLX is too old to export shapes, its runtime is imported into our own environment.
    """
    if exports_shapes(environment_info):
        return environment._replace(as_metal=True)
    return environment._replace(
        python=sys.executable, kind="ours", as_metal=True, package=environment_info.folder
    )
