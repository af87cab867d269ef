"""From statements to source text, a file for each kind of machine."""
