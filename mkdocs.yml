site_name: alignlib
site_dir: dist/site
theme:
  name: mkdocs
  highlightjs: false # it would come from another host
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Using it:
      - start.md
      - configuration.md
      - data.md
      - workflow.md
      - sweeps.md
      - reports.md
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
      - rewards.md
      - distillation.md
      - kd.md
      - seqkd.md
      - minillm.md
      - distillm.md
  - Running at scale:
      - layouts.md
      - checkpoints.md
      - staged.md
      - performance.md
  - reference.md
  - architecture.md
