"""`hyperpar run`: starts workers, watches them, and starts them again. Imports no framework."""
