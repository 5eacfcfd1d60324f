"""Reading users' rows: where they are, their file formats, their columns and their layouts."""
