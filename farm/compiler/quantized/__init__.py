"""Turns the products of quantised tensors into integer ones, for every back end."""
