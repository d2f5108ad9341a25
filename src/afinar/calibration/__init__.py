"""Running a model on sample data to learn what each layer's inputs are like, and using that."""
