"""What an evaluation reports: measures with intervals, figures and the HTML page."""
