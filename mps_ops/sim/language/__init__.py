"""Private. Reads Metal source, holds it to the rules, and rewrites it as C++."""
