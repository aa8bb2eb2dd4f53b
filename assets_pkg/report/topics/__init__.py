"""The findings, one module per topic.

Each has `format_headlines`, whose few short lines open the summary, and `format_details`, which follow them.
"""
