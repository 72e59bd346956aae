"""The HTML report, the crop figure and the cost plot."""
