def collapse_whitespace(text):
    """Undo the line wrapping of terminal output."""
    return " ".join(text.split())
