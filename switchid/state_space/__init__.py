"""Jump Markov linear models: the model, its initialization and its closed-form M-step."""
