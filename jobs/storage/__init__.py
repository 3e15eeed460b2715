"""The store that holds clips and uploads, and the links to them."""
