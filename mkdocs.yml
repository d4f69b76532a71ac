site_name: policysample
site_description: Fast, exact and reproducible policy heads for JAX
site_dir: build/site
use_directory_urls: false
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            extensions: [scripts/griffe_heads.py]
nav:
  - index.md
  - Functions:
      - heads.md
      - logits.md
      - returns-and-losses.md
      - critics.md
      - data.md
      - language-models.md
      - linalg.md
  - Training:
      - training.md
      - agents.md
      - flax.md
      - equinox.md
      - own-agent.md
      - checkpoints.md
      - deployment.md
  - Environments:
      - environments.md
      - gymnasium.md
      - simulators.md
      - self-play.md
  - Debugging:
      - edge-cases.md
      - tape.md
  - Reference:
      - determinism.md
      - porting.md
      - performance.md
      - benchmarks.md
      - api.md
      - development.md
