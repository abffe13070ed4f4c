site_name: energy-models
site_description: Networks whose forward pass is energy minimisation, in JAX and Flax
site_dir: build/site
use_directory_urls: false  # so that the pages also open as files
strict: true

nav:
  - Get started: index.md
  - Guides:
      - Energies:
          - Descent: descent.md
          - Search: search.md
          - Gradients: gradients.md
          - Writing and testing an energy: energies.md
          - Your own attention: attention.md
          - Training at the minimum: equilibrium.md
          - Layers in your own model: layers.md
          - Your own training loop: own-loop.md
          - Landscapes: landscapes.md
      - Experiments:
          - Training: training.md
          - Sweeps: sweeps.md
          - Data: data.md
          - Image files and arrays: data-images.md
          - Tables and bags: data-tables.md
          - Graph files: data-graphs.md
          - Splits, copies and groups: splits.md
          - Runs: runs.md
          - TPUs, GPUs and several hosts: accelerators.md
          - Your own model on a built-in problem: own-model.md
          - Adding a model or a task: extending.md
      - Vision transformers:
          - Inside a ViT: inside.md
          - Transformer Doctor: doctor.md
      - Notebooks:
          - Write an energy: notebooks/01_write_an_energy.md
          - Hopfield memories: notebooks/02_hopfield_memories.md
          - Inside an Energy Transformer: notebooks/03_inside_an_energy_transformer.md
          - Graphs: notebooks/04_graphs.md
          - The workspace: notebooks/05_associative_workspace.md
          - Abstractors: notebooks/06_abstractors.md
          - Treat a ViT: notebooks/07_treat_a_vit.md
          - Sudoku: notebooks/08_sudoku.md
          - Your own attention: notebooks/09_your_own_attention.md
          - From memory to generation: notebooks/10_from_memory_to_generation.md
          - A memory of pictures: notebooks/11_a_memory_of_pictures.md
          - Search: notebooks/12_search.md
  - Models:
      - Energy Transformer: energy-transformer.md
      - Generating images: density.md
      - On graphs: graphs.md
      - On text: language.md
      - Hopfield networks: hopfield.md
      - A memory: memory.md
      - Reasoning: reasoning.md
      - Sudoku: sudoku.md
      - Associative Transformer: associative-transformer.md
      - Abstractors: abstractors.md
  - Results:
      - Overview: results.md
      - Completing images: results/images.md
      - Minima and densities: results/trained-energies.md
      - Search: results/search.md
      - Sudoku: results/sudoku.md
      - Text: results/text.md
      - Graphs: results/graphs.md
      - Hopfield networks: results/hopfield.md
      - The Associative Transformer: results/associative-transformer.md
      - Abstractors: results/abstractors.md
      - Inside vision transformers: results/vision-transformers.md
      - Muon or AdamW: results/optimisers.md
      - Performance: performance.md
  - Reference:
      - em: api.md
      - em.energies: api/energies.md
      - em.hopfield: api/hopfield.md
      - em.losses: api/losses.md
      - em.nn: api/nn.md
      - em.data: api/data.md
      - em.analysis: api/analysis.md
      - em.plot: api/plot.md
      - em.tasks: api/tasks.md
      - em.testing: api/testing.md
      - Glossary: glossary.md
      - Changelog: CHANGELOG.md
      - Contributing: CONTRIBUTING.md

theme:
  name: material
  font: false  # the site loads nothing from another host
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy, toc.follow, toc.integrate]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra_css: [style.css]
extra:
  generator: false
  polyfills: [search/worker.js]  # written by docs/search.py
  search_keywords:  # a search for one of these words shows that page first
    index.md: install installation quickstart tutorial demo
    descent.md: descend optimiser optimizer convergence
    training.md: recipes configuration hyperparameters callbacks logging
    sweeps.md: sweeps
    data.md: datasets
    data-images.md: parquet
    data-tables.md: csv
    splits.md: leakage duplicates
    runs.md: resume checkpoints export
    accelerators.md: gpus tpus cuda distributed
    glossary.md: notation
    api/nn.md: etblock
    CHANGELOG.md: changelog upgrade

exclude_docs: |
  /*.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/hooks.py, docs/search.py]
markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search: {separator: '[\s\-,:;!?=\[\]()"/.]+|&[lg]t;'}
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false  # the source is read, and JAX is never imported
            extensions: [dataclasses, docs/reference.py]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_", "^__call__$"]
            heading_level: 2
            inherited_members: true
            line_length: 88
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
