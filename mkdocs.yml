site_name: claret
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
nav:
  - index.md
  - Tutorials: [tutorials/images.md, tutorials/language.md, tutorials/speech.md, tutorials/new-gpu.md]
  - Guides:
      - command-line.md
      - checkpoints.md
      - tasks.md
      - evaluating.md
      - data.md
      - running.md
      - training.md
      - weights.md
      - families.md
      - building.md
      - text.md
      - generating.md
      - preferences.md
      - adapters.md
      - gguf.md
      - encoders.md
      - segmentation.md
      - speech.md
      - quantization.md
      - serving.md
      - files.md
      - devices.md
      - gpus.md
      - tools.md
      - opencl.md
      - migrating.md
  - Reference:
      - reference/index.md
      - reference/sessions.md
      - reference/training.md
      - reference/nn.md
      - reference/text.md
      - reference/speech.md
      - reference/tools.md
      - onnx.md
      - ops.md
  - Inside claret: [performance.md, architecture.md]
