"""From the results file to the tables and the chart. Nothing here measures."""
