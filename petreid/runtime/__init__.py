"""Tensors on a device: transfers, mixed precision and seeding."""
