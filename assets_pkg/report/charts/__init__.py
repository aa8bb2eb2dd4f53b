"""One function per chart, each of which returns its axes. Matplotlib is imported when a chart is drawn."""
