"""Read photos and labels in any supported layout into one table, and split it by animal."""
