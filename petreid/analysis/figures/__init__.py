"""Plotly figures, one module per kind. `petreid.analysis.charts` plots all that a study has data for."""
