"""Sphinx's settings for `make docs`. The pages are the repository's own Markdown files, where they lie."""

project = "rgbwfuse"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "baselines/*.md", "isp/*.md", "metrics/*.md"]
html_theme = "furo"
html_title = project
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints = "description"
autodoc_default_options = {"exclude-members": "model_config"}
napoleon_use_ivar = True
