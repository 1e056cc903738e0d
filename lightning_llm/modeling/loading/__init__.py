"""From a name, a folder or a config to a model, with LoRA or sharded, and back to a folder."""
