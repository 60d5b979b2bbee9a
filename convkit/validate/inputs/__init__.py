"""Makes up inputs for a model, and checks those that the user gives."""
