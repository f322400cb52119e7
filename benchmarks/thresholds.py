"""``python -m benchmarks.thresholds``: the measurements behind the numeric thresholds."""

import tempfile
from pathlib import Path

import mlx_lm

from benchmarks.speed import smol
from fixtures.repos import Repo, build_adapter, fuse
from validate_model import validate


def show(name, target, **options):
    result = validate(target, **options)
    measured = result.measurements
    figures = {
        "loss": measured.loss,
        "peak": max(layer.peak for layer in measured.layers),
        "KL": measured.kl_divergence,
        "top-1": measured.top1_agreement,
        "adapter kept": measured.adapter_retained,
        "times the noise": max(
            (layer.error / layer.noise for layer in measured.layer_errors if layer.noise),
            default=None,
        ),
    }
    shown = ", ".join(f"{key} {value:.5g}" for key, value in figures.items() if value is not None)
    print(f"{name}: {result.verdict}, {shown}", flush=True)


def main(root):
    source = Repo(smol())
    show("original", source, reference=True)
    conversions = {"float16": {"dtype": "float16"}}
    conversions |= {f"{bits}-bit": {"quantize": True, "q_bits": bits} for bits in (8, 4, 3, 2)}
    for name, how in conversions.items():
        mlx_lm.convert(str(source.path), str(root / name), **how)
        show(name, root / name, against=source, reference=True)
    show(
        "heads 18/6", source.copy(root / "heads").set(num_attention_heads=18, num_key_value_heads=6)
    )
    show("norms + 1", source.copy(root / "norms").change("norm.weight", lambda a: a + 1))
    for name, base in (("bfloat16", source), ("4-bit", Repo(root / "4-bit"))):
        adapter = build_adapter(root / f"adapter-{name}", base, layers=8, rank=8, strength=0.02)
        fused = fuse(base, adapter, root / f"fused-{name}")
        show(f"{name} fuse", fused, against=base, adapter=adapter)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
