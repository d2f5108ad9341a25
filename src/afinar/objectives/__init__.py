"""What training minimises: a file for each objective, behind one table."""
