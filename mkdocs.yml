site_name: stepwell
site_description: Everything between the loss and a safe checkpoint in PyTorch training.
use_directory_urls: false # so that site/index.html opens without a server

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: examples/*

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

nav:
  - README.md
  - tutorial.md
  - Tasks:
      - lora-trl.md
      - actor-critic.md
      - diffusion-ema.md
      - moe-muon.md
      - slurm-s3.md
      - data.md
      - stages.md
      - monitoring.md
      - migrating.md
  - Training:
      - step.md
      - recipes.md
      - optimizers.md
      - rules.md
      - precision.md
      - dialects.md
      - trainers.md
      - lightning.md
      - axolotl.md
      - torchtitan.md
  - Saving:
      - checkpoints.md
      - loader.md
      - object-stores.md
      - libraries.md
      - export.md
      - foreign.md
  - Scaling up:
      - engines.md
      - topology.md
      - gpu.md
  - Reference:
      - errors.md
      - cli.md
      - reference.md
      - checkpoint-format.md
      - benchmarks.md
  - Inside stepwell:
      - walkthrough.md
      - architecture.md
      - adding-a-rule.md
