site_name: optlinear
strict: true
# tools/manual.py writes the pages there.
docs_dir: build/manual
# The site opens from its files, and fetches nothing.
use_directory_urls: false
theme:
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - scripts.md
      - recipes.md
      - examples.md
      - migrating.md
  - Topics:
      - models.md
      - formats.md
      - calibration.md
      - checkpoints.md
      - gguf.md
      - adapters.md
      - tokens.md
      - ecosystem.md
      - serving.md
      - gpus.md
      - memory.md
      - distributed.md
      - experts.md
  - Reference:
      - api.md
      - files.md
      - performance.md
      - sweep.md
      - changelog.md
  - Development:
      - contributing.md
      - architecture.md
      - patches.md
      - extending.md
      - fusion.md
      - kernels.md
