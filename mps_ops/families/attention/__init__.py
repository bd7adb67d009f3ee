"""Fused attention: the forward pass, for prefill and decoding, and its gradients."""
