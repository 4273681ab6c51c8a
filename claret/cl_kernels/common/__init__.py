"""Launchers and templates that serve every back end."""
