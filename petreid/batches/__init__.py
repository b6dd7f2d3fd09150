"""From photos to batches: the image cache, augmentation and PK sampling."""
