# Paths in `nav` start at the project's root: see docs/site/hooks.py.
site_name: jax_ext
site_dir: build/site
strict: true
use_directory_urls: false  # So that the site opens from a folder, without a server.
hooks: [docs/site/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, jax_ext]
exclude_docs: |
  /site/*
  !/site/style.css

theme:
  name: readthedocs
  highlightjs: false  # It would come from the network.
extra_css: [docs/site/style.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Reads the source, and imports nothing.
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: README.md
  - Start:
      - docs/start/built-in-operations.md
      - docs/start/first-kernel.md
      - docs/start/wgmma.md
      - docs/start/examples.md
  - Guides:
      - docs/guides/training.md
      - docs/guides/matrix-multiplication.md
      - docs/guides/epilogues.md
      - docs/guides/mixture-of-experts.md
      - docs/guides/expert-parallelism.md
      - docs/guides/fp8.md
      - docs/guides/built-in-collectives.md
      - docs/guides/overlap.md
      - docs/guides/fused-operations.md
      - docs/guides/writing-kernels.md
      - docs/guides/kernel-rules.md
      - docs/guides/checking-and-tuning.md
      - docs/guides/writing-collective-kernels.md
      - docs/guides/several-hosts.md
      - docs/guides/im2col.md
      - docs/guides/memory.md
      - docs/guides/ahead-of-time.md
      - docs/guides/troubleshooting.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/support.md
      - docs/reference/tensor-maps.md
      - docs/reference/device-header.md
      - docs/reference/commands.md
      - docs/reference/environment.md
      - docs/reference/performance.md
      - docs/reference/glossary.md
  - Design:
      - docs/design/architecture.md
      - docs/design/gemm.md
      - docs/design/loss-head.md
      - docs/design/moe.md
      - docs/design/expert-parallelism.md
      - docs/design/fp8.md
      - docs/design/collectives.md
      - docs/design/overlap.md
      - docs/design/hosts.md
      - docs/design/fused-kernels.md
      - docs/design/program-format.md
  - Project:
      - CONTRIBUTING.md
      - CHANGELOG.md
