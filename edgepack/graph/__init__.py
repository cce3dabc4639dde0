"""The graph that every model becomes: its operators, their forms, and their counts."""
