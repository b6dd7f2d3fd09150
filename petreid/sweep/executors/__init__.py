"""Where trials run: in this process, on a private local Ray, or on a Ray cluster."""
