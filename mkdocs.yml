site_name: fl-dpftrl
site_description: Differentially private federated learning for Flower, with correlated noise
strict: true
# Pages end in .html, so that the site also opens from a folder. Only its search needs a server.
use_directory_urls: false

theme:
  name: material
  font: false # Web fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

extra_css: [site.css]
plugins: [search]
hooks: [docsite/links.py]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that the same headings have in plain Markdown.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: index.md
  - contents.md
  - Tutorials:
      - tutorials/start.md
      - Many devices: tutorials/devices.md
      - A few hospitals: tutorials/hospitals.md
  - How-to guides:
      - how-to/choosing.md
      - how-to/migration.md
      - how-to/frameworks.md
      - how-to/silos.md
      - how-to/statistics.md
      - how-to/recipes.md
      - how-to/studies.md
      - how-to/apps.md
      - how-to/ray.md
      - how-to/deployment.md
      - how-to/consortium.md
      - how-to/joining.md
      - how-to/state.md
      - how-to/secure-aggregation.md
      - how-to/audit.md
  - Explanations:
      - explanation/correlated-noise.md
      - explanation/guarantee.md
      - explanation/sampling.md
      - explanation/consortium.md
      - explanation/mechanisms.md
      - explanation/settings.md
      - explanation/results.md
      - explanation/performance.md
      - explanation/tensorflow-privacy.md
      - explanation/theory.md
      - explanation/architecture.md
  - Reference:
      - reference/glossary.md
      - reference/strategy.md
      - reference/plans.md
      - reference/api.md
      - reference/commands.md
      - reference/options.md
      - reference/data.md
      - reference/report.md
      - reference/online.md
