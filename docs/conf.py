"""Sphinx's settings for `make docs`. The source folder is the root, where the README is."""

project = "reelq"
root_doc = "docs/index"
include_patterns = ["*.md", "docs/**"]
extensions = ["myst_parser", "sphinxcontrib.mermaid"]
myst_heading_anchors = 4
myst_fence_as_directive = ["mermaid"]
# Pygments cannot highlight some of the examples, which then stay plain.
suppress_warnings = ["misc.highlighting_failure"]
html_theme = "furo"
html_title = "reelq"
html_show_copyright = False
