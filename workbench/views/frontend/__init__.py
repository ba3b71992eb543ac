"""The browser side of the widgets: one script for each page, and the components that it draws."""
