"""Facts about boards and cores, and what work costs on them."""
