"""The frozen weight: packed rows, where they live, and the products with them."""
