"""Evaluates finished trials under other conditions: corrupted queries, masked backgrounds and re-ranking."""
