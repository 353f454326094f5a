"""One HTML file about a run, several runs or a study. Python works out what is shown, and page.js draws it."""

from steadyrl.report.page import Report, make_report

__all__ = ["Report", "make_report"]
