"""What every page for a browser shares: its templates, its charts, and tables for the terminal too."""
