site_name: avalanche_robust
theme:
  name: readthedocs
nav:
  - index.md
  - Learn:
      - tutorial.md
      - own-method.md
      - threat-model.md
      - methods.md
  - Use:
      - plugins.md
      - strategies.md
      - attacks.md
      - metrics.md
      - experiments.md
      - data.md
      - reports.md
  - Figures:
      - results.md
      - speed.md
  - Look up:
      - reference.md
      - glossary.md
      - development.md
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-chtml.js
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            members_order: source
