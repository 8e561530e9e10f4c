site_name: queue-runtime
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [docs/site_hooks.py]
exclude_docs: "*.py"
validation: { omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn }
not_in_nav: /repository/**

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_", "^__init__$", "!_sync$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Tutorial: tutorial.md
  - Guides:
      - Frameworks: [django.md, flask.md, sync.md, migrating.md, temporal.md]
      - Jobs:
          [transactions.md, depends.md, failures.md, schedules.md, uniqueness.md, groups.md,
           limits.md, batches.md, testing.md]
      - Workflows: [steps.md, waits.md, sagas.md, flows-by-key.md, trees.md, dependencies.md]
      - Agents: [streams.md, agents.md]
      - Isolation: [processes.md, fair-share.md, pipeline.md]
      - Operations:
          [job-control.md, dashboard.md, observability.md, sentry.md, deployment.md, upgrading.md,
           copying.md, scaling.md]
  - Explanations: [guarantees.md, how-it-is-tested.md, replay.md, performance.md, architecture.md]
  - Reference:
      [tasks.md, workers.md, databases.md, django-reference.md, cli.md, api.md, signatures.md,
       drivers.md]
