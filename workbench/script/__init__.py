"""From settled choices to the text of a standalone script."""
