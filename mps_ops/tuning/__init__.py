"""Private. Measuring on the user's Mac. It sits above ops/, as it runs the operators."""
