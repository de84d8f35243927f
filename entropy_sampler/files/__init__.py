"""Reading the files that users give us, and writing files safely."""
