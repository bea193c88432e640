"""Generation of C and Python source from Programs, through the templates."""
