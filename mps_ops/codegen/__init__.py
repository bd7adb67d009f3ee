"""This private package builds each kernel's Metal source and packs its parameters."""
