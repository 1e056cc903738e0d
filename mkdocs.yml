site_name: lightning_llm
site_description: Train language and speech models on PyTorch Lightning, straight from raw files
strict: true
# The site then also opens from a folder, without a server.
use_directory_urls: false
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [style.css]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members: false
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            show_signature: true
            separate_signature: true
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}

nav:
  - Introduction: index.md
  - Guides:
      - guides/chat-model.md
      - guides/slurm.md
      - guides/whisper.md
      - guides/own-task.md
      - from-scratch.md
      - migrating.md
  - Tasks:
      - pretraining.md
      - sft.md
      - images.md
      - dpo.md
      - kto.md
      - reward-models.md
      - grpo.md
      - tools.md
      - distillation.md
      - masked-lm.md
      - classification.md
      - speech.md
      - cortex.md
  - Data:
      - data.md
      - your-data.md
      - formats.md
      - speech-data.md
      - cleaning.md
      - remote.md
  - Training:
      - model.md
      - lora.md
      - runs.md
      - resume.md
      - judging.md
      - estimate.md
      - gpu.md
      - distributed.md
  - Reference:
      - reference/modules.md
      - reference/data.md
      - reference/others.md
      - reference/commands.md
  - Inside:
      - tasks.md
      - architecture.md
      - fast-path.md
      - performance.md
      - tested.md
      - CONTRIBUTING.md
      - CHANGELOG.md
