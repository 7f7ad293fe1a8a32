"""What the view of an optimizer is made from: its wrappers, its groups, its slots and its schedulers."""
