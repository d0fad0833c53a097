"""The Pyro plugin: distributions over whole sequences, and an MCMC kernel for the modes."""
