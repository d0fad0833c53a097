"""The randomized structure search of Bianchi et al. (2020)."""
