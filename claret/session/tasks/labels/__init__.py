"""Labels as they are written, and what a head makes of them: one class, several, or numbers."""
