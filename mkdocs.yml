site_name: grainmix
site_description: Weighted dataset mixtures that can change mid-run without losing or repeating a token
strict: true
validation:
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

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
          options:
            members: false
            members_order: source
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list

nav:
  - Home: index.md
  - tutorial.md
  - concepts.md
  - How to:
      - how-to/maxtext.md
      - how-to/pytorch.md
      - how-to/bucket.md
      - how-to/mix-by-field.md
      - how-to/attention-mask.md
      - how-to/fine-tune.md
      - how-to/token-budget.md
      - how-to/change-the-data.md
      - how-to/did-the-model-see-this.md
      - how-to/fill-in-the-middle.md
      - how-to/loss-spike.md
      - how-to/find-weights.md
      - how-to/port-a-recipe.md
      - how-to/anneal.md
      - how-to/branch-a-run.md
      - how-to/validate-by-source.md
      - how-to/weights-from-the-loss.md
      - how-to/long-context.md
  - Reference:
      - Describing a run:
          - reference/mixture-file.md
          - reference/steering.md
          - reference/order.md
          - reference/other-loaders.md
      - Reading data:
          - reference/formats.md
          - reference/tables.md
          - reference/storage.md
          - reference/indexing.md
          - reference/sources.md
          - reference/text.md
          - reference/fine-tuning.md
      - Training:
          - reference/batches.md
          - reference/records.md
          - reference/multi-host.md
          - reference/maxtext.md
          - reference/pytorch.md
      - Changing a run:
          - reference/resuming.md
          - reference/changing-data.md
          - reference/checkpoint-format.md
      - Commands:
          - reference/cli.md
          - reference/convert.md
          - reference/pack.md
      - reference/api.md
  - performance.md
  - architecture.md
