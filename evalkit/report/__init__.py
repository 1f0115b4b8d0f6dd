"""Records to tables, plots, cards and the page. No torch."""
