"""Data that ships in the package; README.md gives its source."""
