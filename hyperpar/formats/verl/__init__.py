"""The files that verl's FSDP workers save, three for each rank."""
