"""The memory and the arithmetic of GPUs, by name."""

import re
from typing import NamedTuple

import torch

from lightning_llm.errors import UserError, suggestion

# Dense half-precision TFLOP/s with float32 sums, and GiB of the commonest model, from the makers' data sheets. The
# first name that matches counts.
_KNOWN = {
    "GB200": (2500, 186),
    "B200": (2250, 179),
    "H100 NVL": (835, 93),
    "H200 NVL": (835, 140),
    "H100 PCIe": (756, 80),
    "H800 PCIe": (756, 80),
    "H100": (989, 80),
    "H200": (989, 140),
    "H800": (989, 80),
    "GH200": (989, 95),
    "A100": (312, 80),
    "A800": (312, 80),
    "L40S": (362, 45),
    "L40": (181, 45),
    "L4": (121, 22.5),
    "A40": (150, 45),
    "A10": (125, 22.5),
    "RTX A6000": (155, 48),
    "RTX 6000 Ada": (364, 48),
    "RTX 5090": (210, 32),
    "RTX 4090": (165, 24),
    "RTX 3090": (71, 24),
    "V100-SXM2": (125, 32),
    "T4": (65, 15),
    "MI300X": (1307, 192),
}
_BEFORE_AMPERE = r"\b(V100|P100|T4)\b"


class Gpu(NamedTuple):
    name: str
    memory: int
    peak_flops: float | None
    has_bfloat16: bool


def gpu_named(name: str) -> Gpu:
    """From a name such as `H100` or `4090`, a size such as `12GB`, or both."""
    size = re.search(r"(?<![\w.])(\d+(?:\.\d+)?) ?gi?b\b", name, re.IGNORECASE)
    kind = _kind_of(name) or next((each for each in _KNOWN if name.upper() in re.split("[ -]", each)[1:2]), None)
    kind = kind or ("V100-SXM2" if "V100" in name.upper() else None)
    if kind is None and size is None:
        raise UserError(
            f'The GPU "{name}" is not known.{suggestion(name.upper(), _KNOWN)} Give its memory, as in 12GB, '
            f"or one of: {', '.join(_KNOWN)}."
        )
    teraflops, memory = _KNOWN.get(kind or "", (None, 0))
    memory = float(size[1]) if size else memory
    return Gpu(name, int(memory * 2**30), teraflops and teraflops * 1e12, not re.search(_BEFORE_AMPERE, name.upper()))


def peak_flops(device: torch.device) -> float | None:
    """The device's most FLOPs a second in half precision, whatever the run's is. None if it is not listed."""
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    # A MIG slice has an unknown share of its GPU.
    if name_of is None or "MIG" in (name := name_of(device)) or (kind := _kind_of(name)) is None:
        return None
    return _KNOWN[kind][0] * 1e12


def _kind_of(name: str) -> str | None:
    """A GeForce with anything after its number, such as Ti or Laptop, is another chip."""
    for kind in _KNOWN:
        end = r"([ -]\d+ ?GB)?$" if re.fullmatch(r"RTX \d+", kind) else r"\b"
        if re.search(rf"\b{re.sub('[ -]', '[ -]?', kind)}{end}", name, re.IGNORECASE):
            return kind
    return None
