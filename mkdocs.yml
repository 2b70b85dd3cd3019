site_name: nbtensor
site_dir: build/site
use_directory_urls: false  # so that the pages also open straight from disk
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the theme's fonts would come from another host
  features: [navigation.sections, navigation.indexes, navigation.footer, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [tools/site_pages.py]
plugins:
  - search:
      separator: '[\s\-.,:()\[\]]+'  # splits at dots, so that "softmax" finds "nbtensor.softmax"
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/site_reference.py]
            docstring_style: numpy
            docstring_options: {warnings: false}  # our docstrings leave the types to the annotations
            docstring_section_style: list
            filters: ["!^_"]
            group_by_category: false
            heading_level: 1
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_members_full_path: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - Basics:
      - tensors.md
      - gradients.md
      - transforms.md
      - exchange.md
  - Coming from:
      - NumPy: differences.md
      - Numba: numba.md
      - JAX: jax.md
      - PyTorch: pytorch.md
      - MXNet: mxnet.md
  - Compiling:
      - choosing.md
      - fusion.md
      - loops.md
      - njit.md
  - Scientific computing:
      - linalg.md
      - complex.md
      - special.md
      - sparse.md
      - ragged.md
      - numpy.md
  - Models:
      - training.md
      - quantization.md
      - models.md
      - files.md
  - Running:
      - cuda.md
      - pipelines.md
      - runtime.md
      - performance.md
  - The project:
      - compatibility.md
      - architecture.md
      - contributing.md
  - API reference:  # tools/site_pages.py adds a page for each public module
      - api/README.md
