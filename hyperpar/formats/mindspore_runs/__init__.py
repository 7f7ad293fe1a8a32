"""What MindSpore's and MindFormers' training runs leave behind, read without either."""
