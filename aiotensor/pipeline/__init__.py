"""Moves tensors between stores and devices. Private.

Only the modules that make or read tensors import torch, and the public calls import those in a
worker thread, when first needed.
"""
