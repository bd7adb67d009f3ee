"""LoRA's two thin products in one launch, and its weights' gradients in another."""
