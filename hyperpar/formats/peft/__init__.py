"""A PEFT adapter: its weights and its config, with a folder for each further adapter."""
