"""Analysis of trial records: data frames, tables, comparisons, Pareto fronts and the report."""
