"""Output formats that several commands share: text tables and HTML pages."""
