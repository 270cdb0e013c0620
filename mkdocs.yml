site_name: anypad
site_description: Pad arrays with any boundary on any side of any axis.
site_dir: build/site
use_directory_urls: false
extra_css: [site.css]
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, examples, src]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: |
  examples/*
  licence.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Arrays and files:
      - Pad an array: arrays.md
      - Run a solver: solvers.md
      - Filter an array: filters.md
      - Use a sphere: spheres.md
      - Split a field: shards.md
      - Pad a file: command-line.md
  - Models:
      - Seamless models: models.md
      - Tiles: tiles.md
      - Batches: batches.md
      - Streams: streams.md
      - Layers: convolutions.md
      - The audit: audit.md
  - Topics:
      - modes.md
      - labels.md
      - Moving from other libraries: migrating.md
      - backends.md
      - compilers.md
      - gpus.md
  - Reference:
      - Overview: api.md
      - anypad: reference/anypad.md
      - anypad.nn: reference/anypad.nn.md
      - anypad.compat: reference/anypad.compat.md
      - anypad.audit: reference/anypad.audit.md
  - About:
      - performance.md
      - scope.md
      - architecture.md
      - changelog.md
      - contributing.md

theme:
  name: material
  font: false  # So that a page fetches nothing from elsewhere.
  features: [content.code.copy, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            # Some layers inherit PyTorch's signature. The tests check each docstring against it.
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            extensions: ["docs/hooks.py:ForReaders"]
            merge_init_into_class: true
            line_length: 90
            members: [indices, plot, uneven]
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
