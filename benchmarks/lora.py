"""The SFT benchmark with the same LoRA adapter on every side."""

from dataclasses import replace

from benchmarks import sft
from benchmarks._harness import Options
from benchmarks.sft import SIZES

__all__ = ["SIZES", "main"]


def main(options: Options) -> None:
    sft.main(replace(options, lora=True))
