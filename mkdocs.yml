# `make docs` builds the site into site/. Paths in `nav` are relative to the repository root:
# see docs/hooks.py.
site_name: SGG Workbench
site_description: A research workbench for unbiased scene graph generation
use_directory_urls: false
hooks: [docs/hooks.py]
watch: [workbench, README.md, CHANGELOG.md, CONTRIBUTING.md]

theme:
  name: material
  font: false # no requests to a font server
  features: [content.code.copy, navigation.sections, search.highlight]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /reports/*/tables/

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # parse the source, and never import torch
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: README.md
  - Getting started:
      - docs/guide.md
      - docs/install.md
      - docs/notebooks.md
  - Tasks:
      - docs/data.md
      - docs/training.md
      - docs/callbacks.md
      - docs/sweeps.md
      - docs/devices.md
      - docs/evaluation.md
      - docs/predicting.md
      - docs/export.md
      - docs/explorer.md
      - docs/figures.md
      - docs/tables.md
      - docs/retrieval.md
      - docs/extending.md
  - Benchmarks:
      - docs/vg150.md
      - docs/open-images.md
      - docs/gqa200.md
      - docs/psg.md
      - docs/hoi.md
      - docs/vrd.md
  - Models:
      - docs/methods.md
      - docs/detectors.md
      - docs/px2graph.md
      - docs/model-card.md
  - Measurements:
      - docs/results.md
      - docs/findings.md
      - reports/README.md
      - docs/performance.md
  - Reference:
      - docs/api.md
      - API reference:
          - docs/reference/data.md
          - docs/reference/training.md
          - docs/reference/extending.md
          - docs/reference/inference.md
          - docs/reference/metrics.md
          - docs/reference/views.md
      - docs/formats.md
      - docs/outputs.md
  - Development:
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
