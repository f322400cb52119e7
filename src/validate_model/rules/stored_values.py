"""Rules for NaN, infinity and runs of zeros in the stored weights."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from validate_model.analysis.repo.stored_weights import ForwardPass, Scan
from validate_model.rules.common import PASS_RULES
from validate_model.rules.rule import Claim, Rule
from validate_model.schema.header import Header, TensorFault
from validate_model.schema.phrasing import pattern_of, quote_names
from validate_model.worker.protocol import Tensor

_OFTEN_ZERO_TENSOR_NAME = re.compile(
    r"bias|lora_b|zero|g_idx|mask|pos(ition)?\w*_emb|token_type|correction", re.I
)
_MIN_ZERO_TAIL_BYTES = 256
_SUSPICIOUS_ZERO_ROW_COUNT = 128


WEIGHTS_NON_FINITE = Rule(
    "weights-non-finite",
    "error",
    "wrong-output",
    "A tensor holds NaN or infinity.",
    "Restore the tensor from the original checkpoint; if a cast to float16 overflowed, use "
    "bfloat16.",
)


@WEIGHTS_NON_FINITE.superseding(*PASS_RULES)
def tensor_holds_nan_or_infinity(scan: Scan, computed: ForwardPass | None) -> Iterator[Claim]:
    layer = computed and computed.first_non_finite
    # Stored attention masks and bounds for clipping use infinity on purpose.
    deliberate = re.compile(r"mask|attn\.bias$|_(min|max)$")
    bad = [
        f
        for f in scan.faults_in_the_model
        if f.kind == "nan" or (f.kind == "infinity" and not deliberate.search(f.name))
    ]
    if bad:
        first = bad[0]
        message = (
            f"`{first.name}` holds {first.amount:,} "
            f"{'NaN' if first.kind == 'nan' else 'infinite'} value"
        )
        if first.amount > 1:
            message += "s"
        message += f"; so do {quote_names((f.name for f in bad[1:]), 3)}" if bad[1:] else ""
        message += f". The pass first goes non-finite in `{layer}`" if layer else ""
        yield Claim(message, general=True, file=first.file, subject=first.name)


WEIGHTS_ZERO = Rule(
    "weights-zero",
    "error",
    "wrong-output",
    "A matrix is all zeros, or a file of full size ends in zeros, as after an interrupted "
    "download.",
    "Download or write the file again, and compare its checksum.",
)


@WEIGHTS_ZERO.superseding(*PASS_RULES)
def tensor_or_file_end_is_zeros(scan: Scan) -> Iterator[Claim]:
    if scan.of_adapter:
        return
    faults, headers = scan.faults_in_the_model, scan.headers
    zeros = {(f.file, f.name): f for f in faults if f.kind in ("zero", "zero-tail")}
    siblings = Counter(pattern_of(name) for header in headers.values() for name in header.tensors)
    zero_siblings = Counter(pattern_of(f.name) for f in zeros.values() if f.kind == "zero")
    scattered = []
    for file, header in headers.items():
        tail = _trailing_zero_bytes(file, header, zeros)
        damaged = [
            fault
            for name, tensor in header.tensors.items()
            if (fault := zeros.get((file, name)))
            and not _is_vocabulary_padding(fault, tensor, scan)
            and _zeros_look_like_damage(
                fault,
                tensor,
                name in tail,
                zero_siblings[pattern_of(name)] < siblings[pattern_of(name)] / 2,
            )
        ]
        if ends := [fault.name for fault in damaged if fault.name in tail]:
            start = min(ends, key=lambda name: header.tensors[name].start)
            message = (
                f"`{file}` has its full size, but its last {sum(tail.values()):,} bytes are zeros, "
                f"from within `{start}` on"
            )
            yield Claim(message, general=True, file=file, subject=start)
        scattered += [fault for fault in damaged if fault.name not in tail]
    if not scattered:
        yield from sorted(_zero_run_claims(scan), key=lambda claim: claim.severity != "error")[:1]
    else:
        first = scattered[0]
        state = "is all zeros" if first.kind == "zero" else f"ends in {first.amount:,} zero bytes"
        others = (
            f"; likewise {quote_names((f.name for f in scattered[1:]), 3)}" if scattered[1:] else ""
        )
        yield Claim(
            f"`{first.name}` {state}{others}", general=True, file=first.file, subject=first.name
        )


def _zero_run_claims(scan: Scan) -> Iterator[Claim]:
    """Yield a claim for each long run of zeros in a tensor, as a multipart download can leave."""
    for fault in (
        f
        for f in scan.faults
        if f.kind == "zero-run" and not _OFTEN_ZERO_TENSOR_NAME.search(f.name)
    ):
        tensor = scan.headers[fault.file].tensors[fault.name]
        if len(tensor.shape) < 2:
            continue
        if scan.rows and tensor.shape[0] >= scan.rows:
            # Reserved and unused tokens may have embedding rows of zeros, but few ordinary tokens
            # do.
            reachable = (scan.tokens or scan.rows) * _row_bytes(tensor) - fault.offset
            grave = min(fault.amount, reachable) >= _SUSPICIOUS_ZERO_ROW_COUNT * _row_bytes(tensor)
            slight = False
        else:
            grave, slight = (
                fault.amount >= _suspicious_zero_run_bytes(tensor),
                fault.amount >= 2**20,
            )
        if grave or slight:
            message = f"`{fault.name}` has a run of {fault.amount:,} zero bytes in its middle"
            yield Claim(
                message,
                general=True,
                file=fault.file,
                subject=fault.name,
                severity="error" if grave else "warning",
            )


def _suspicious_zero_run_bytes(tensor: Tensor) -> float:
    """The minimum length of a zero run that is an error: a quarter of a matrix, or one expert."""
    stacked = len(tensor.shape) == 3 and min(tensor.shape[1:]) > 16
    share = 0.9 / tensor.shape[0] if stacked else 0.25
    return max((tensor.end - tensor.start) * min(share, 0.25), 4 * _MIN_ZERO_TAIL_BYTES)


def _trailing_zero_bytes(
    file: str, header: Header, zeros: dict[tuple[str, str], TensorFault]
) -> dict[str, int]:
    """Count the zero bytes at the end of a weight file, by the tensor that they lie in."""
    tail = {}
    for name in sorted(header.tensors, key=lambda name: -header.tensors[name].end):
        if (fault := zeros.get((file, name))) is None:
            break
        tail[name] = fault.amount
        if fault.kind != "zero":
            break
    return tail


def _row_bytes(tensor: Tensor) -> int:
    return (tensor.end - tensor.start) // max(math.prod(tensor.shape[:-1]), 1)


def _is_vocabulary_padding(fault: TensorFault, tensor: Tensor, scan: Scan) -> bool:
    if fault.kind == "zero" or len(tensor.shape) != 2 or scan.rows is None:
        return False
    rows = tensor.shape[0]
    return rows >= scan.rows and rows - fault.amount // _row_bytes(tensor) >= (
        scan.tokens or 0.9 * rows
    )


def _zeros_look_like_damage(
    fault: TensorFault, tensor: Tensor, ends_file: bool, unlike_siblings: bool
) -> bool:
    if _OFTEN_ZERO_TENSOR_NAME.search(fault.name) and not fault.name.endswith(".biases"):
        return False
    if sum(size > 1 for size in tensor.shape) < 2:
        # Some architectures store norm weights as offsets from zero, but then every layer's norm is
        # zero.
        return fault.kind == "zero" and "norm" in fault.name and unlike_siblings
    if fault.kind == "zero":
        return True
    if fault.amount < _MIN_ZERO_TAIL_BYTES:
        return False
    # Pruning and padding leave a few whole rows of zeros, but a failed write can start mid-row.
    whole_rows = fault.amount % _row_bytes(tensor) < 4
    return ends_file or not whole_rows or fault.amount >= _suspicious_zero_run_bytes(tensor)
