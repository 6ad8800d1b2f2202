site_name: Lengthwise
site_description: Linear-attention and hybrid models that recall past their training length
site_dir: build/site
exclude_docs: results/
hooks: [scripts/references.py]
theme: {name: readthedocs, highlightjs: false}
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            show_signature_annotations: true
            docstring_options: {warnings: false}
nav:
  - index.md
  - Train short, run long:
      - tutorial.md
      - text.md
      - recipes.md
      - long-inputs.md
      - evaluation.md
      - needles.md
      - scaling.md
  - Try an idea:
      - extending.md
      - studies.md
      - ccq.md
      - dat.md
  - Bring a model:
      - other-models.md
      - benchmarks.md
  - Use the ops and layers:
      - ops.md
      - models.md
  - What was measured:
      - lm-far.md
      - results.md
      - performance.md
  - Reference:
      - python.md
      - commands.md
      - settings.md
      - formats.md
      - glossary.md
      - changelog.md
      - architecture.md
