"""Imported by the server that `launch` forks its ranks from: whatever each rank would otherwise do alike.

It must start no thread and touch no process group, since neither survives a fork.
"""

import gc
from importlib import import_module

gc.disable()

_TASKS = ("pretrain", "sft", "mlm", "dpo.data", "dpo.module", "grpo.module", "asr.module")
_MODELS = ("bert", "gpt2", "llama", "mixtral")
for name in [
    "lightning_llm.cli.run",
    *(f"lightning_llm.tasks.{task}" for task in _TASKS),
    *(f"transformers.models.{model}.modeling_{model}" for model in _MODELS),
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.ops.op_builder.all_ops",
    "torch._inductor.compile_fx",
    "torch.utils.cpp_extension",
    "pandas",
    "peft",
    "s3fs",
    "tests.harness.faults",
]:
    import_module(name)

# Both fill caches: of the parser's signatures, and of the thousand patterns by which transformers renames weights.
_configs = import_module("lightning_llm.cli.init").shipped_configs()
import_module("lightning_llm.cli.config").Config("fit", "", [f"--config={_configs / 'pretrain.yaml'}"])
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
# DeepSpeed finds out which of its ops fit this machine by starting two more processes.
dict(import_module("deepspeed.ops").__compatible_ops__)

gc.freeze()
gc.enable()
