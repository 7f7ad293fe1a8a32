"""An optimizer's state as leaves that are named after its parameters."""
