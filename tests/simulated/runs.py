"""`lightning-llm` on the simulated accelerator, with a report of what the device saw in each step."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
from lightning import Callback
from lightning.pytorch.accelerators import Accelerator

from lightning_llm.cli import main
from lightning_llm.modeling.generation.completions import Sampler
from tests.harness.launch import succeed
from tests.simulated import device


class SimulatedAccelerator(Accelerator):
    def setup(self, trainer):
        # Lightning takes any device that it does not know for CUDA.
        trainer.precision_plugin.device = device.NAME

    def setup_device(self, device):
        pass

    def teardown(self):
        pass

    @staticmethod
    def parse_devices(devices):
        return 1

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(device.NAME, 0)]

    @staticmethod
    def auto_device_count():
        return 1

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def name():
        return device.NAME


class Watch(Callback):
    """A step runs from its first batch's arrival to the next step's, but for a validation and what follows that."""

    def __init__(self):
        self.steps, self.sampling = [], []
        sample = Sampler.sample

        def watched(sampler, *arguments):
            waits, casts = len(device.log.waits), len(device.log.casts)
            batches = sample(sampler, *arguments)
            # A router is left to autocast's own cache, which the simulation lacks.
            named = sampler._model.named_parameters()
            weights = {weight.data_ptr() for name, weight in named if weight.ndim > 1 and ".gate." not in name}
            cast = [pointer for pointer in device.log.casts[casts:] if pointer in weights]
            longest = max(len(ids) for batch in batches for ids in batch)
            found = {"waits": device.log.waits[waits:], "longest": longest, "batches": len(batches)}
            self.sampling.append(found | {"most_casts_of_a_weight": max(map(cast.count, set(cast)), default=0)})
            del device.log.waits[waits:]
            return batches

        Sampler.sample = watched

    def on_train_start(self, trainer, module):
        self._step, self._paused = trainer.global_step, True
        transfer = trainer.strategy.batch_to_device

        def watched(*arguments, **options):
            if self._paused and trainer.training:
                self._paused = False
                device.log.__init__()
            return transfer(*arguments, **options)

        trainer.strategy.batch_to_device = watched

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step > self._step:
            self._step, log = trainer.global_step, device.log
            wide = sorted(
                {each.where for each in log.products if each.dtype != torch.bfloat16 and each.smallest_side > 1}
            )
            found = {"waits": log.waits, "products": len(log.products), "wide_products": wide}
            self.steps.append(found | {"kernel_calls": log.kernel_calls, "copies_ahead": log.copies_ahead})
            log.__init__()

    def on_validation_end(self, trainer, module):
        self._paused = True

    def on_fit_end(self, trainer, module):
        report = {"steps": self.steps, "sampling": self.sampling, "precision": trainer.precision}
        report["tf32"] = torch.get_float32_matmul_precision() != "highest"
        Path(trainer.default_root_dir, "device.json").write_text(json.dumps(report))


def _command(arguments):
    device.install()
    device.module.has_bfloat16 = "NO_BFLOAT16" not in os.environ
    device.module.capacity = float(os.environ.get("CAPACITY", "inf"))
    sys.argv[1:] = arguments
    main()


def fit(config, run, *overrides, **options):
    """The command's output, and the device's report."""
    strategy = {"class_path": "lightning.pytorch.strategies.SingleDeviceStrategy"}
    strategy["init_args"] = {"device": f"{device.NAME}:0"}
    arguments = ["fit", f"--config={config}", f"--trainer.default_root_dir={run}", *overrides]
    arguments += [
        f"--trainer.accelerator={{class_path: {__name__}.SimulatedAccelerator}}",
        f"--trainer.strategy={json.dumps(strategy)}",
    ]
    output = succeed(partial(_command, [*arguments, f"--trainer.callbacks+={__name__}.Watch"]), None, **options)
    return output, json.loads((run / "device.json").read_text())
