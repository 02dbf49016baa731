site_name: alignlib
site_dir: dist/site
theme:
  name: mkdocs
  highlightjs: false # it would come from another host
exclude_docs: |
  *.py
  __pycache__/
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/field_comments.py]
            filters: ["!^_", "^__(call|add|getitem|len)__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            group_by_category: false
            show_root_heading: true
            show_root_full_path: false
            show_labels: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            line_length: 100
nav:
  - index.md
  - Using it:
      - start.md
      - configuration.md
      - data.md
      - files.md
      - hub.md
      - chats.md
      - workflow.md
      - sweeps.md
      - reports.md
      - models.md
      - evaluation.md
      - plugins.md
      - migration.md
  - Algorithms:
      - sft.md
      - reward-model.md
      - dpo.md
      - kto.md
      - ppo.md
      - grpo.md
      - online-dpo.md
      - rewards.md
      - agents.md
      - distillation.md
      - on-policy-kd.md
      - kd.md
      - seqkd.md
      - minillm.md
      - distillm.md
  - Running at scale:
      - layouts.md
      - generators.md
      - checkpoints.md
      - staged.md
      - performance.md
      - gpu-testing.md
  - reference.md
  - api.md
  - architecture.md
