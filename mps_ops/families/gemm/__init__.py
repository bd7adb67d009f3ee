"""Matrix multiplication, and the epilogue that convolution shares with it."""
